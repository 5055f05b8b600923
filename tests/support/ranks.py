"""Real processes in a gloo group on the loopback interface, started once for many cases."""

import contextlib
import datetime
import multiprocessing.connection
import os
import sys
import traceback

import torch
import torch.distributed as dist

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

_PATIENCE = 120  # seconds; a hang becomes a failure


class Ranks:
    def __init__(self, count, directory):
        self.count, self._directory, self._starts = count, directory, 0
        self._workers = []

    def run(self, function, *arguments):
        """Call a module-level function on every rank, and fail if it fails on any."""
        if not self._workers:
            self._start()
        for _, pipe in self._workers:
            pipe.send((function, arguments))
        waiting = {pipe: rank for rank, (_, pipe) in enumerate(self._workers)}
        while waiting:
            ready = multiprocessing.connection.wait(list(waiting), _PATIENCE)
            try:
                failure = ready[0].recv() if ready else "no answer"
            except EOFError:
                failure = f"rank {waiting[ready[0]]} died"
            if failure:
                self.stop()  # the others may be left inside a collective
                raise AssertionError(f"with ranks {list(waiting.values())} running: {failure}")
            del waiting[ready[0]]

    def stop(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers = []

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "torch._dynamo", "pytest"])  # imported only once
        self._starts += 1
        store = self._directory / f"store{self._starts}"
        for rank in range(self.count):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(rank, self.count, store, theirs), daemon=True
            )
            process.start()
            theirs.close()
            self._workers.append((process, ours))


def _serve(rank, count, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    patience = datetime.timedelta(seconds=_PATIENCE)
    dist.init_process_group("gloo", store.as_uri(), patience, count, rank)
    with contextlib.suppress(EOFError):
        while True:
            function, arguments = pipe.recv()
            try:
                function(*arguments)
            except BaseException:  # pytest's own failures are not Exceptions
                pipe.send(f"rank {rank} raised\n{traceback.format_exc()}")
            else:
                pipe.send(None)
