"""Waits for the server, and then keeps it busy."""

import itertools
import os
import time

import requests

url = f"http://127.0.0.1:{os.environ.get('JOB_PORT', '8411')}"
session = requests.Session()
session.trust_env = False
while True:
    try:
        session.get(f"{url}/health")
        break
    except requests.ConnectionError:
        time.sleep(0.5)

for n in itertools.count():
    reply = session.post(f"{url}/v1/completions", json={"model": "tiny", "prompt": "w1 w2 w3", "max_tokens": 16})
    reply.raise_for_status()
    print(f"reply {n}: {reply.json()['choices'][0]['text']}", flush=True)
