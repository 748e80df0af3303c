"""A stand-in for a cloud's APIs on loopback: it records every call, and can fail any one of them."""

import contextlib
import json
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class RefusalError(Exception):
    def __init__(self, code, message="", status=400):
        super().__init__(message or code)
        self.code, self.status = code, status


def require(condition, code, message="", status=400):
    if not condition:
        raise RefusalError(code, message, status)


class StandIn:
    """Nothing that takes time in a cloud happens here until `tick`."""

    def __init__(self):
        self.calls, self.lock, self.mistakes = [], threading.RLock(), []
        self.page_size = 2
        self.failing = {}
        """Errors by action, for as long as they are here."""
        self.fault = None
        """The number of a call that fails, and whether it first takes effect."""

    def sent(self, action):
        return [params for each, params in self.calls if each == action]

    def perform(self, action, params, handler):
        self.calls.append((action, params))
        number, takes_effect = self.fault or (None, False)
        if action in self.failing:
            raise self.failing[action]
        if number != len(self.calls):
            return handler()
        if takes_effect:
            with contextlib.suppress(RefusalError):
                handler()
        raise self.outage(takes_effect)

    def page(self, items, token):
        """Small pages, whatever was asked for, so that a caller which reads only the first is caught."""
        end = int(token or 0) + self.page_size
        return items[int(token or 0) : end], str(end) if end < len(items) else None

    @contextlib.contextmanager
    def listening(self):
        stand_in = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version, wbufsize, disable_nagle_algorithm = "HTTP/1.1", -1, True

            def answer(self):
                body = self.rfile.read(int(self.headers.get("content-length", 0))).decode()
                with stand_in.lock:
                    try:
                        status, headers, text = stand_in.answer(self.command, self.path, self.headers, body)
                    except Exception:  # A request that the API's model forbids, or that is not stood in for.
                        stand_in.mistakes.append(traceback.format_exc())
                        status, headers, text = 400, {}, json.dumps({"error": {"message": "mistake"}})
                self.send_response(status)
                for name, value in (headers | {"content-length": len(text.encode())}).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(text.encode())

            do_GET = do_POST = do_PUT = do_DELETE = answer

            def log_message(self, *_):
                pass

        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            self.url = f"http://127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            try:
                yield self
            finally:
                server.shutdown()
        assert not self.mistakes, self.mistakes[0]
