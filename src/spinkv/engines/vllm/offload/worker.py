"""A worker's side: it carries out the scheduler's orders, and reports what is done."""

import time
from concurrent import futures
from typing import Any

import torch
from torch import Tensor

from spinkv.engines.vllm.offload.entries import Entries, Piece
from spinkv.engines.vllm.offload.jobs import Job, Threads
from spinkv.engines.vllm.offload.messages import Orders, Reports

# A step with nothing to compute waits this long for news. Each holds the GIL for about 2 ms, and a restore needs it.
IDLE_SECONDS, RESTORING_SECONDS = 0.01, 0.04


class Worker:
    """Has the methods that vLLM's `OffloadingConnector` calls on its own worker."""

    def __init__(self, entries: Entries, blocks_per_chunk: int, device: torch.device, wary: bool) -> None:
        self.entries, self._blocks_per_chunk, self._device = entries, blocks_per_chunk, device
        self._threads = Threads(entries, device, wary)
        self._jobs: dict[int, Job] = {}
        self._questions: dict[int, futures.Future[list[bool]]] = {}
        self._reports, self._failed = Reports(), set[str]()

    def handle_preemptions(self, orders: Orders) -> None:
        """Before the forward pass, which may overwrite the blocks of the jobs to flush."""
        self._questions |= {number: self._threads.ask(chunks) for number, chunks in orders.questions.items()}
        flushed = orders.jobs_to_flush or set()
        for number in flushed & orders.store_jobs.keys():
            # The pages' tickets may already be those of the sequences that come next.
            self._start_store(number, orders.store_jobs.pop(number), with_first_token=False)
        self._threads.step([self._jobs[number] for number in flushed & self._jobs.keys()])

    def start_kv_transfers(self, orders: Orders) -> None:
        for number, order in orders.load_jobs.items():
            self._jobs[number] = self._threads.start(self._pieces(order.src_spec, order.dst_spec), order.req_id)
        if orders.idle:
            tasks = [job.tasks for job in self._jobs.values() if job.tasks]
            last: list[Any] = [next((x for x in reversed(some) if not x.done()), some[0]) for some in tasks]
            seconds = RESTORING_SECONDS if any(job.request for job in self._jobs.values()) else IDLE_SECONDS
            futures.wait([*self._questions.values(), *last], seconds, futures.FIRST_COMPLETED)

    def prepare_store_kv(self, orders: Orders) -> None:
        for number, order in orders.store_jobs.items():
            self._start_store(number, order, with_first_token=True)

    @torch.inference_mode()
    def get_finished(self, finished_requests: set[str]) -> tuple[set[str], set[str]]:
        restored = set()
        for number in [number for number, job in self._jobs.items() if all(x.done() for x in reversed(job.tasks))]:
            job, statistics = self._jobs.pop(number), self._reports.transfer_stats
            self._reports.mark_completed(number, success=job.request is None or not job.given_up)
            if job.request is not None:
                restored.add(job.request)
                if job.given_up:
                    self._failed.add(job.request)
                    continue
                self._hand_over(job.pieces)
            if moved := sum(task.result() for task in job.tasks):
                (statistics.load if job.request else statistics.store).record(moved, time.perf_counter() - job.began)
        return set(), restored

    def take_failed_recving(self) -> set[str]:
        failed, self._failed = self._failed, set()
        return failed

    def build_connector_worker_meta(self) -> Reports | None:
        for number in [number for number, answer in self._questions.items() if answer.done()]:
            self._reports.answers.append((number, self._questions.pop(number).result()))
        reports, self._reports = self._reports, Reports()
        return reports if reports.completed_jobs or reports.answers else None

    def shutdown(self) -> None:
        self._threads.finish(list(self._jobs.values()))
        self.entries.store.close()

    @torch.inference_mode()
    def _start_store(self, number: int, order: Any, with_first_token: bool) -> None:
        pieces = self._pieces(order.dst_spec, order.src_spec)
        for piece in pieces:
            if not piece.begin and (exact := self.entries.groups[piece.chunk.group].exact):
                token = exact.first_token(piece.blocks[:1])
                piece.first_token = token if with_first_token else torch.zeros_like(token)
        self._jobs[number] = self._threads.start(pieces, None)

    def _pieces(self, stored: Any, pooled: Any) -> list[Piece]:
        """Pairs a job's chunks with its blocks. Both are in the order of the groups."""
        ids: list[int] = pooled.block_ids.tolist()
        blocks: Tensor = torch.tensor(ids, dtype=torch.int64, device="cpu", pin_memory=self._device.type == "cuda")
        blocks, pieces, at = blocks.to(self._device, non_blocking=True), [], 0
        spans = zip(self.entries.groups.items(), pooled.group_sizes, pooled.block_indices, strict=True)
        for (number, group), size, index in spans:
            stop, skip = at + size, index % self._blocks_per_chunk
            for chunk in (chunk for chunk in stored.chunks if chunk.group == number):
                end = min(stop, at + self._blocks_per_chunk - skip)
                opening = (chunk.end - 1) // (group.block_tokens * self._blocks_per_chunk) * self._blocks_per_chunk
                first = max((i + 1 for i in range(at, end) if not ids[i]), default=at)  # 0 has left a sliding window
                begin = (opening + skip + first - at) * group.block_tokens
                pieces.append(Piece(chunk, begin, blocks[first:end], (end - first) * group.block_bytes))
                at, skip = end, 0
            if at != stop:
                raise RuntimeError(f"vLLM gave {size} blocks of group {number} that do not match their chunks")
        return pieces

    def _hand_over(self, pieces: list[Piece]) -> None:
        for number, group in self.entries.groups.items():
            if group.exact and (own := [piece for piece in pieces if piece.chunk.group == number]):
                group.exact.void(torch.cat([piece.blocks for piece in own]))
                if own[0].first_token is not None:
                    group.exact.adopt(own[0].blocks[:1], own[0].first_token.to(self._device))
