"""Serve a folder on loopback, with a delay before each answer. It prints its port."""

import argparse
import asyncio
import socket

from aiohttp import web

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("seconds", type=float)
    arguments = parser.parse_args()

    @web.middleware
    async def delay(request: web.Request, handler) -> web.StreamResponse:
        await asyncio.sleep(arguments.seconds)
        return await handler(request)

    application = web.Application(middlewares=[delay])
    application.router.add_static("/", arguments.folder)
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    web.run_app(application, sock=listener, print=None, access_log=None)
