"""A loopback proxy that adds delay, drops connections and answers with errors."""

import asyncio
import contextlib
import sys
import threading
import time

_REQUESTS = (b"GET /", b"HEAD /", b"PUT /", b"POST /", b"DELETE /")


class Proxy:
    def __init__(self, port, delay=0.0, window=64 << 20):
        """`delay` is added to a round trip. At most `window` bytes are under way on a connection, as in TCP."""
        self._port, self._delay, self._window = port, delay, window
        self.requests, self.downloaded, self.uploaded = [], 0, 0
        self.fault = lambda request: None
        """From a request's first line to None, a status, or ("up" or "down", the bytes to pass before hanging up)."""
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(asyncio.start_server(self._serve, "127.0.0.1", 0, limit=1 << 20))
        self.address = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def close(self):
        async def end():
            self._server.close()
            for task in (tasks := asyncio.all_tasks() - {asyncio.current_task()}):
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(end(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _serve(self, from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._port, limit=1 << 20)
        allowed = {}

        async def receive(way, reader, queue, room):
            while data := await reader.read(1 << 20):
                if way == "up" and data.startswith(_REQUESTS):
                    self.requests.append(line := data.partition(b"\r\n")[0].decode())
                    if isinstance(fault := self.fault(line), int):
                        to_client.write(b"HTTP/1.1 %d No\r\nContent-Length: 0\r\nConnection: close\r\n\r\n" % fault)
                        break
                    allowed.clear()
                    allowed.update([fault] if fault else [])
                self.downloaded += len(data) * (way == "down")
                self.uploaded += len(data) * (way == "up")
                left = allowed.get(way, sys.maxsize)
                allowed[way] = left - len(data)
                queue.put_nowait((time.monotonic() + self._delay / 2, data[:left]))
                if len(data) > left:
                    break
                room[0] -= len(data)
                while room[0] <= 0:
                    room[1].clear()
                    await room[1].wait()
            queue.put_nowait((0, None))

        async def send(writer, queue, room):
            def acknowledge(count):
                room[0] += count
                room[1].set()

            while (item := await queue.get())[1] is not None:
                await asyncio.sleep(item[0] - time.monotonic())
                writer.write(item[1])
                await writer.drain()
                self._loop.call_later(self._delay / 2, acknowledge, len(item[1]))

        receivers, senders = [], []
        for way, reader, writer in (("up", from_client, to_server), ("down", from_server, to_client)):
            queue, room = asyncio.Queue(), [self._window, asyncio.Event()]
            receivers.append(asyncio.create_task(receive(way, reader, queue, room)))
            receivers[-1].add_done_callback(lambda _, queue=queue: queue.put_nowait((0, None)))
            senders.append(asyncio.create_task(send(writer, queue, room)))
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait(senders, return_when=asyncio.FIRST_COMPLETED)
        for task in (*receivers, *senders):
            task.cancel()
        await asyncio.gather(*receivers, *senders, return_exceptions=True)
        to_client.close()
        to_server.close()


def first(count, words, fault):
    """For `Proxy.fault`: the first `count` requests that have all of `words`."""
    hits = []

    def decide(request):
        if len(hits) < count and all(word in request for word in words.split()):
            hits.append(request)
            return fault
        return None

    decide.hits = hits
    return decide


if __name__ == "__main__":
    print(Proxy(int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3])).address, flush=True)
    sys.stdin.read()
