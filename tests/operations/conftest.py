SLOWEST = [
    "test_up",
    "test_team",
    "test_clusters",
    "test_review",
    "test_stored_formats",
    "test_housekeeping",
    "test_kills",
    "test_faults",
    "test_hosts",
]


def pytest_collection_modifyitems(items):
    """The slowest files start first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: SLOWEST.index(item.path.stem) if item.path.stem in SLOWEST else len(SLOWEST))
