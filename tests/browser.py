import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from selenium import webdriver

from tests.servers import eventually

FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
FLAGS += "--disable-component-update --disable-sync --disable-dev-shm-usage"


@contextmanager
def chromium():
    program, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("chromium and chromedriver are not on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in [*FLAGS.split(), "--window-size=1280,800", *["--no-sandbox"] * as_root]:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


def take_picture(browser, name):
    """For the docs, once the page is still, if RLHF_SCREENSHOTS names a folder."""
    if pictures := os.environ.get("RLHF_SCREENSHOTS"):
        eventually(lambda before=[None]: before.append(browser.get_screenshot_as_png()) or before[-1] == before[-2])
        browser.save_screenshot(str(Path(pictures, f"{name}.png")))
