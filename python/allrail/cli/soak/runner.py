"""Runs the phases of a soak test on one rank, and writes the report however the test ends."""

import logging
import signal
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Self

import click
import numpy as np

from allrail import _core
from allrail.cli.device_backends import CpuBackend, CudaBackend, count_gpus
from allrail.cli.measure import SECONDS_PER_SIZE, BenchmarkCase
from allrail.cli.soak.monitor import Monitor, print_progress
from allrail.cli.soak.traffic import Traffic
from allrail.config import normalize_value
from allrail.doctor import Finding, has_failure
from allrail.doctor.fabric import FabricReport
from allrail.doctor.report_file import write_report
from allrail.doctor.sharing import gather_structs, sanitize_report
from allrail.doctor.soak_report import (
    ATTACH_ADVICE,
    RankStatus,
    SoakOptions,
    SoakReport,
    Timing,
    collect_findings,
)
from allrail.errors import AllrailError, ConfigError
from allrail.gpu import open_device
from allrail.group import Group
from allrail.rendezvous import read_local_rank

_TIMED_COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "broadcast")
_TIMED_SIZES = (1 << 10, 16 << 10, 256 << 10, 4 << 20, 32 << 20)
_WARMUP_ITERATIONS = 5


def select_device(name: str) -> tuple[str, str]:
    """Return the group's device and, if it is the CPU, the reason."""
    name = normalize_value(name).lower()
    try:
        if name not in ("auto", "cuda"):
            if not open_device(name):
                return "cpu", "--device cpu was given"
            count_gpus(name)
            return name, ""
        open_device("cuda")  # Fails without importing torch, which takes seconds.
        return f"cuda:{read_local_rank() % count_gpus('cuda')}", ""
    except (ConfigError, click.UsageError) as error:
        if name != "auto":
            raise click.UsageError(str(error)) from None
        return "cpu", str(error)


def _describe_error(error: Exception) -> str:
    return str(error) if isinstance(error, AllrailError) else f"{type(error).__name__}: {error}"


class SoakRunner:
    """A context manager around start-up and `run`. Its exit writes the final report."""

    def __init__(
        self, options: SoakOptions, device: str, path: Path | None, *, is_output_merged: bool
    ) -> None:
        self.device, self._cpu_reason = select_device(device)
        self.fabric = FabricReport([], [], [])
        self.status = RankStatus(device=self.device)
        self.report = SoakReport(
            "incomplete", [], options, 0, None, [], [], "the test ended earlier", [], []
        )
        self.is_quiet = False
        self.written_path: Path | None = None  # None if the last write failed.
        self._path = path
        self._is_output_merged = is_output_merged
        self._monitor = Monitor(self.status)
        self._cleanup = ExitStack()
        self._handled_signals = [
            number
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
            if signal.getsignal(number) != signal.SIG_IGN  # nohup ignores SIGHUP.
        ]
        self._defers_signals = self._has_signal = self._is_interrupted = False

    def __enter__(self) -> Self:
        logger = logging.getLogger("allrail")
        logger.addHandler(self._monitor)
        self._cleanup.callback(logger.removeHandler, self._monitor)
        for number in self._handled_signals:
            previous_handler = signal.signal(number, self._handle_signal)
            self._cleanup.callback(signal.signal, number, previous_handler)
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> bool:
        self._defers_signals, self._has_signal = True, False
        with self._cleanup:
            if isinstance(error, Exception):
                self.fabric.findings.append(Finding("error", _describe_error(error), ATTACH_ADVICE))
            elif error:
                self._is_interrupted = True
            self._write_report(is_final=True)
        return True

    def _handle_signal(self, number: int, frame: object) -> None:
        """A signal stops all ranks after the current batch. A second Ctrl-C does not wait."""
        if not self._defers_signals or (self._has_signal and number == signal.SIGINT):
            raise KeyboardInterrupt
        self._has_signal = True

    def run(self, group: Group, rank_0_host: str | None) -> None:
        """A collective call. `rank_0_host` is None under a launcher."""
        self._defers_signals = True
        self.status.rank = self.report.written_by = group.rank
        self.is_quiet = self._is_output_merged and group.rank != 0
        try:
            self.report.options = gather_structs(group, self.report.options)[0]
            backend = (
                CpuBackend() if self.device == "cpu" else CudaBackend(self.device, graph=False)
            )
            cases = self._time_allrail(group, backend) if self._run_traffic(group, backend) else []
            self._gather_statuses(group)
        except BaseException as error:
            self._monitor.record_links(group)
            self._monitor.record_counters()
            if not isinstance(error, Exception):
                raise
            self.status.error = _describe_error(error)
            _notify_peers(group, self.status.error)
            return
        if cases:
            self._time_nccl(group, cases, rank_0_host)

    def _synchronize_ranks(self, group: Group, *conditions: bool) -> list[bool]:
        """Return whether the test must end early, then each condition on any rank."""
        self._monitor.record_links(group)
        flags = np.array([self._has_signal, bool(self.status.wrong_call), *conditions], np.uint8)
        has_signal, has_wrong_call, *results = map(bool, group.all_reduce(flags, "max"))
        self._is_interrupted |= has_signal
        return [has_signal or has_wrong_call, *results]

    def _gather_statuses(self, group: Group) -> None:
        self._monitor.record_links(group)
        self._monitor.record_counters()
        self.report.ranks = gather_structs(group, self.status)

    def _print_progress(self, text: str) -> None:
        if not self.is_quiet:
            print_progress(text)

    def _run_traffic(self, group: Group, backend: CpuBackend) -> bool:
        """Return whether the traffic ran for the whole duration."""
        options, get_elapsed_seconds = self.report.options, self._monitor.get_elapsed_seconds
        traffic = Traffic(group, backend, options, self.status, get_elapsed_seconds)
        checkpoint_interval = min(max(options.duration_seconds / 20, 1), 10)
        next_checkpoint, is_checkpoint_due = 0.0, True
        self._print_progress(f"Soak test of {group.size} ranks on {self.device}. Ctrl-C ends it.")
        self._monitor.start_clock()
        while True:
            if is_checkpoint_due:
                self._gather_statuses(group)
                self._write_report(is_final=False)
                self._print_progress(self.report.format_progress())
                next_checkpoint = get_elapsed_seconds() + checkpoint_interval
            traffic.run_batch()
            self.report.traffic_seconds = seconds = get_elapsed_seconds()
            must_stop, is_complete, is_checkpoint_due = self._synchronize_ranks(
                group, seconds >= options.duration_seconds, seconds >= next_checkpoint
            )
            if must_stop or is_complete:
                return not must_stop

    def _time_allrail(self, group: Group, backend: CpuBackend) -> list[BenchmarkCase]:
        """Return the cases that were timed, or none if the test was interrupted."""
        self._print_progress("Timing allrail")
        options = self.report.options
        # A graph rounds up the number of calls, so either all ranks use graphs or none does.
        backend.uses_graphs = all(status.device != "cpu" for status in self.report.ranks)
        seconds = min(SECONDS_PER_SIZE, options.duration_seconds / 100)
        cases = [
            BenchmarkCase(group, backend, collective, "bfloat16", "sum", 0, size, seconds)
            for collective in _TIMED_COLLECTIVES
            for size in _TIMED_SIZES
            if size <= max(options.max_size, _TIMED_SIZES[0])
        ]
        for case in cases:
            result = case.measure_call(None, _WARMUP_ITERATIONS, group, in_place=True)
            self.report.timings.append(
                Timing(
                    case.collective,
                    case.byte_count,
                    case.dtype,
                    backend.uses_graphs,
                    round(result["time_us"], 2),
                    int(result["wrong"]),
                )
            )
            if self._synchronize_ranks(group)[0]:
                return []
        return cases

    def _get_nccl_skip_reason(self, group: Group) -> str:
        """A collective call that returns "" if NCCL can run."""
        if not self.report.options.nccl:
            return "--no-nccl was given"
        for status in self.report.ranks:
            if status.device == "cpu":
                reason = f" (rank {group.rank}: {self._cpu_reason})" * bool(self._cpu_reason)
                return f"it needs a GPU on every rank, and rank {status.rank} uses the CPU{reason}"
        from allrail.cli import nccl

        return nccl.get_unavailable_reason(group)

    def _time_nccl(self, group: Group, cases: list[BenchmarkCase], host: str | None) -> None:
        """An error in NCCL is recorded, but does not fail the test."""
        try:
            if reason := self._get_nccl_skip_reason(group):
                self.report.nccl_skip_reason = reason
                return
            from allrail.cli import nccl

            # NCCL can hang or abort the process, so the report is complete before it starts.
            self.report.nccl_skip_reason = "it did not finish"
            self._write_report(is_final=True)
            self._print_progress("Timing NCCL")
            for number in self._handled_signals:  # Python's handlers do not run inside NCCL.
                signal.signal(number, signal.SIG_DFL)
            with closing(nccl.Nccl(group, host)) as baseline:
                for case, timing in zip(cases, self.report.timings, strict=True):
                    result = case.measure_call(None, _WARMUP_ITERATIONS, baseline, in_place=True)
                    timing.nccl_us = round(result["time_us"], 2)
            self.report.nccl_skip_reason = None
        except Exception as error:
            self.report.nccl_skip_reason = f"it failed: {_describe_error(error)}"
            _notify_peers(group, _describe_error(error))

    def _write_report(self, *, is_final: bool) -> None:
        report = self.report
        if report.written_by is not None:
            peers = [status for status in report.ranks if status.rank != self.status.rank]
            report.ranks = sorted([*peers, self.status], key=lambda status: status.rank)
        report.rails, report.hosts = self.fabric.rails, self.fabric.hosts
        report.findings = [*collect_findings(report.ranks, report.timings), *self.fabric.findings]
        if is_final and has_failure(report.findings, strict=report.options.strict):
            report.result = "failed"
        elif is_final:
            report.result = "interrupted" if self._is_interrupted else "passed"
        path = self._path or Path(f"allrail-soak-{report.options.start_time:%Y%m%dT%H%M%SZ}.json")
        try:
            write_report(path, report)
            self.written_path = path
        except OSError as error:
            self.written_path = None
            print_progress(f"Cannot write the report to {path}: {error.strerror}")


def _notify_peers(group: Group, message: str) -> None:
    """Fail the group, so that the peers stop and their reports have the cause."""
    _core.fail_group(group, f"rank {group.rank} ended the soak test: {sanitize_report(message)}")
