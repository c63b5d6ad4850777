"""Feeds its steps from a task inside a span, and cancels it at a signal to the event loop."""

# group: asyncio
# signal: SIGTERM pid

import asyncio
import itertools
import signal

import stepwatch


@stepwatch.span("produce")
async def produce(queue):
    try:
        for number in itertools.count():
            await queue.put(number)
    except asyncio.CancelledError:
        print("cancelled")
        raise


async def main():
    queue, signals = asyncio.Queue(2), asyncio.Queue()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, signals.put_nowait, "SIGTERM")
    producer, total = asyncio.create_task(produce(queue)), 0
    for _ in stepwatch.iterate(range(30)):
        total += await asyncio.sleep(0.02, await queue.get())
        stepwatch.step()
    print("ready", flush=True)
    print("total", total, "signal", await signals.get())
    producer.cancel()
    await asyncio.sleep(0.4)
    print("further signals", signals.qsize(), "tasks", len(asyncio.all_tasks()))


asyncio.run(main())
