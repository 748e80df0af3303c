"""Requests through the local fleet's gateway, of which none may fail."""

import contextlib
import threading
import time

import openai

WORDS = 200


def client_of(fleet):
    url = fleet.get("ig/public")["status"]["endpoints"]["openAI"]
    return openai.OpenAI(base_url=url, api_key="unused", max_retries=0)


def long_stream(client, model):
    """A stream from the stand-in engine that lasts four seconds, which is longer than any step of a move."""
    chunks = client.chat.completions.create(stream=True, model=model, messages=[], extra_body={"min_tokens": WORDS})
    answer = "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert len(answer.split()) == WORDS, answer
    return answer


@contextlib.contextmanager
def traffic(fleet, model="team/model", callers=4, ask=long_stream):
    """Keep callers asking while the block runs, and give it their answers. `ask` raises if an answer is wrong."""
    answers, failures, done = [], [], threading.Event()

    def call(client):
        with client:
            while not done.is_set():
                try:
                    answers.append(ask(client, model))
                except Exception as error:
                    failures.append(f"{error!r} at {time.strftime('%H:%M:%S')}")
                    time.sleep(0.2)

    threads = [threading.Timer(number, call, [client_of(fleet)]) for number in range(callers)]
    for thread in threads:
        thread.start()
    try:
        yield answers
    finally:
        done.set()
        for thread in threads:
            thread.join()
    sent = len(answers) + len(failures)
    assert not failures, f"{len(failures)} of {sent} requests to {model} failed, first with: {failures[0]}"
    assert answers
