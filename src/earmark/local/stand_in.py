"""The engine for any image that the local fleet cannot run. It speaks OpenAI's protocol and says that it is simulated.

It imports only the standard library, because a fleet may run dozens.
"""

import json
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

_SECONDS_PER_WORD = 0.02


class Engine(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, port: int, image: str, model: str) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self.image, self.model = image, model


class Handler(BaseHTTPRequestHandler):
    server: Engine

    def _head(self, status: int, content_type: str) -> None:
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.send_header("connection", "close")
        self.end_headers()

    def _reply(self, status: int, body: object) -> None:
        self._head(status, "application/json")
        self.wfile.write(json.dumps(body).encode())

    def _refuse(self, status: int, message: str) -> None:
        self._reply(
            status, {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": None}}
        )

    def do_GET(self) -> None:
        models = {
            "object": "list",
            "data": [{"id": self.server.model, "object": "model", "created": 0, "owned_by": "simulated"}],
        }
        self._reply(200, models if self.path == "/v1/models" else {"status": "simulated"})

    def do_POST(self) -> None:
        try:
            request = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))))
            model = request["model"]
        except (ValueError, KeyError, TypeError):
            return self._refuse(400, "The body must be a JSON object with a model.")
        path = self.path.partition("?")[0]
        if path not in ("/v1/chat/completions", "/v1/completions"):
            return self._refuse(404, "The simulated engine has only /v1/chat/completions and /v1/completions.")
        if model != self.server.model:
            return self._refuse(404, f"This engine serves {self.server.model}.")
        return self._complete(request, chat="chat" in path)

    def _complete(self, request: dict[str, Any], *, chat: bool) -> None:
        text = f"This answer is simulated: the local fleet does not run {self.server.image}."
        words = [f"{word} " for word in text.split()]
        if isinstance(least := request.get("min_tokens"), int):
            words += ["... "] * (min(least, 10_000) - len(words))
        words[-1] = words[-1].rstrip()
        usage = {"prompt_tokens": 0, "completion_tokens": len(words), "total_tokens": len(words)}

        def body(field: str, content: str, finish: str | None) -> dict[str, Any]:
            kind = "text_completion" if not chat else "chat.completion.chunk" if field == "delta" else "chat.completion"
            said = {field: {"role": "assistant", "content": content}} if chat else {"text": content}
            choices = [{"index": 0, "finish_reason": finish, **said}]
            return {
                "id": "simulated",
                "object": kind,
                "created": int(time.time()),
                "model": self.server.model,
                "choices": choices,
            }

        if not request.get("stream"):
            return self._reply(200, body("message", "".join(words), "stop") | {"usage": usage})
        self._head(200, "text/event-stream")
        for chunk in [*(body("delta", word, None) for word in words), body("delta", "", "stop") | {"usage": usage}]:
            self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())
            time.sleep(_SECONDS_PER_WORD)
        self.wfile.write(b"data: [DONE]\n\n")
        return None


if __name__ == "__main__":
    with Engine(int(sys.argv[1]), *sys.argv[2:]) as engine:
        engine.serve_forever()  # As with real engines, SIGTERM cuts the streams in flight.
