"""A Tailrace client in pyzmq and msgpack alone, written from docs/protocol.md.

python plain_client.py tcp://127.0.0.1:5570
"""

import itertools
import sys

import msgpack
import zmq


class PlainClient:
    """One request at a time, and no retries."""

    def __init__(self, url):
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.linger, self.socket.rcvtimeo = 0, 10_000
        self.socket.connect(url)
        self.ids = itertools.count(1)

    def call(self, body, *payloads):
        request_id = next(self.ids)
        self.socket.send_multipart([msgpack.packb([1, request_id, body]), *payloads])
        while True:
            header, *frames = self.socket.recv_multipart()
            _, reply_id, reply = msgpack.unpackb(header)
            if reply_id == request_id:
                break
        for error in [reply, *(part.get("error") for part in reply.get("parts", []))]:
            if error and error["type"] == "error":
                raise RuntimeError(f"{error['code']}: {error['message']}")
        return reply, frames

    def produce(self, topic, partition, records):
        """Return the offset of the first record."""
        body = {"type": "produce", "parts": [{"topic": topic, "partition": partition}]}
        reply, _ = self.call(body, msgpack.packb(records))
        return reply["parts"][0]["offset"]

    def read_to_end(self, topic, partition):
        place = {"topic": topic, "partition": partition, "offset": 0, "epoch": 0}
        while True:
            reply, frames = self.call({"type": "fetch", "parts": [place]})
            if not reply["parts"]:
                return
            part = reply["parts"][0]
            if part["gap"] or part["rewound"]:
                print(f"jumping from {place['offset']} to {part['next_offset']}", file=sys.stderr)
            else:
                yield from msgpack.unpackb(frames[0])
            place.update(offset=part["next_offset"], epoch=part["epoch"])


def main(url):
    client = PlainClient(url)
    client.call({"type": "create_topic", "topic": "greetings", "exist_ok": True})
    records = [b"hello", [b"world", b"a key", 1700000000000, [["language", b"en"]]]]
    print("stored at offset", client.produce("greetings", 0, records))
    for _, _, offset, _, key, value, headers in client.read_to_end("greetings", 0):
        print(offset, key, value, headers)


if __name__ == "__main__":
    main(sys.argv[1])
