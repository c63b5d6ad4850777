"""Awaits child processes and executor jobs from its steps, and needs each child's own status."""

# group: asyncio

import asyncio
import contextvars

from _plain import steps


async def upload(number):
    child = await asyncio.create_subprocess_exec("sh", "-c", f"exit {number}")
    return await child.wait(), await asyncio.to_thread(pow, number, 2)


print([asyncio.run(upload(number)) for number in steps(12, pause_s=0.07)])
print("context variables", [variable.name for variable in contextvars.copy_context()])
