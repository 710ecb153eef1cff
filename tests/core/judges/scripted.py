"""An OpenAI-compatible server on loopback that does what a test tells it."""

import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def answers_in(question):
    return [match[2] for match in re.finditer(r"<(answer-[AB]-\w+)>\n(.*?)\n</\1>", question, re.DOTALL)]


def likes_good(question):
    a, b = (text.count("good") for text in answers_in(question))
    return f"Counted the word.\nVerdict: {'A' if a > b else 'B' if b > a else 'tie'}"


def one_answer(question):
    """Scores it, criticises it or rewrites it, as asked."""
    answer = re.search(r"<(answer-\w+)>\n(.*?)\n</\1>", question, re.DOTALL)[2]
    if question.startswith("Rewrite"):
        return answer.replace("bad", "good") if "good" in answer or "bad" in answer else "good"
    return f"It could be kinder.\nScore: {min(10, 2 + answer.count('good'))}"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            keys = {"key": self.headers["Authorization"], "azure_key": self.headers["api-key"]}
            server.seen.append({"time": time.monotonic(), "path": self.path, **keys, **body})
            fault = server.faults.pop(0) if server.faults else None
        fault = fault() if callable(fault) else fault
        status, headers, text = fault or (200, {}, None)
        text = text or json.dumps(
            {"choices": [{"message": {"content": server.reply(body["messages"][-1]["content"])}}]}
        )
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(text.encode())}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


@contextmanager
def scripted_server():
    """Set `reply` to a function of the question, and `faults` to (status, headers, body) for the next requests."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
    server.request_queue_size = 64
    server.server_bind()
    server.server_activate()
    vars(server).update(seen=[], faults=[], reply=likes_good, lock=threading.Lock())
    server.url = f"http://127.0.0.1:{server.server_port}/v1"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
