"""The course of a run: whose turn it is, what is logged, and when it saves and stops.

A script's loop takes one turn at a time, a training step or an evaluation. Whatever ends a run
early, the checkpoint that it leaves lies between two turns, so that resuming repeats nothing.
"""

from __future__ import annotations

import shutil
import signal
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import torch
from annotated_types import Ge, Lt
from torch import Tensor

from infra.accel.devices import check_device
from infra.dist import ranks, rng
from infra.dist.layout import arrange
from infra.dist.ranks import ParallelArgs
from infra.errors import UsageError, notify, require
from infra.flags import Count, NonNegative, Size
from infra.hf.export import export
from infra.optim import Optimizer
from infra.record import checkpoint, config
from infra.record.early_stopping import EarlyStopping
from infra.record.profiler import Profiler
from infra.record.run_folder import RunFolder
from infra.record.run_layout import step_name
from infra.record.signals import Interrupted, handling
from infra.record.terminal import Report
from infra.record.trackers import Trackers
from infra.stats import Stats, peak_memory, take_phases
from model import Transformer

if TYPE_CHECKING:
    from infra.inputs import Inputs


@dataclass(frozen=True)
class RunArgs:
    """The run: its length, folder, checkpoints and logs."""

    steps: Count | None = None  # Steps to train, cycling the data; 0 only evaluates.
    epochs: Size | None = None  # Passes over the data if --steps is not set; by default 1.
    seed: Annotated[int, Ge(0), Lt(2**32)] = 0  # Of data order, sampling and new weights.
    config: str | None = None  # Flags from a TOML file or a run's config.json; these here win.
    out_dir: str | None = None  # A folder or fsspec URL; by default a new one under runs/.
    resume: bool = False  # Go on from the newest checkpoint, or start afresh if there is none.
    save_every: Count = 0  # Steps between checkpoints, besides the last step's; 0 for none.
    save_minutes: NonNegative = 30.0  # Minutes between checkpoints; 0 for none.
    keep: Size = 2  # Checkpoints to keep.
    export_every: Count = 0  # Steps between Hugging Face exports to exports/; 0 for none.
    upload_to: str | None = None  # An fsspec URL that gets a copy of the folder at every save.
    eval_every: Count = 0  # Steps between evaluations, besides the first and last; 0 for none.
    patience: Count = 0  # Stop after this many evaluations with no new best, and keep the best.
    min_delta: NonNegative = 0.0  # How much a new best must gain in reward, or drop in loss.
    tracker: tuple[Literal["wandb", "tensorboard"], ...] = ()  # Also send the metrics here.
    run_name: str | None = None  # The run's name in a tracker; by default its folder's.
    profile: bool = False  # Write a Chrome trace of three steps to trace.json.
    parallel: ParallelArgs = ParallelArgs()
    # Of exported matrices. auto is --dtype, so that an export is the model that was evaluated.
    export_dtype: Literal["auto", "float32"] = "auto"

    def __post_init__(self) -> None:
        require(bool(self.eval_every) or not self.patience, "--patience needs --eval-every")
        require(bool(self.patience) or not self.min_delta, "--min-delta needs --patience")
        found = bool(self.out_dir or self.upload_to)
        require(found or not self.resume, "--resume needs the --out-dir of the run to go on with")
        two_urls = "://" in (self.out_dir or "") and bool(self.upload_to)
        require(not two_urls, "with --upload-to, --out-dir must be a local folder")


@dataclass
class _Progress:
    step: int = 0  # finished training steps
    evaluated: int = -1  # the last step that was evaluated


class Run:
    """Reads `run` from a script's `Args`, and records all of its flags."""

    def __init__(self, args: Any) -> None:
        self.args: RunArgs = args.run
        flags = config.flatten(args)
        check_device(args.compute.device)
        arrange(self.args.parallel, args.compute.torch_device, flags)
        self._leads, self._alone = ranks.world.rank == 0, ranks.world.size == 1
        self._trackers = Trackers(self.args.tracker if self._leads else ())
        self.folder = RunFolder(flags)
        self._close = weakref.finalize(self, self.folder.close)  # also if the set-up fails
        if ranks.world.watchdog:
            ranks.world.watchdog.clean_up = self._close
        self.started = self.folder.started
        self.evaluating = False
        self._progress = _Progress()
        self._setup_seconds: float | None = None
        self._signal: int | None = None
        self._in_turn = False
        self._last_unsaved = False  # the last checkpoint has failed
        self._first_step, self._saved_at = 0, 0.0
        self._rng: dict[str, Any] = {}  # the generators as training left them
        self._stopping = EarlyStopping(self.folder.path, self.args.patience, self.args.min_delta)
        self._profiler = Profiler(self.folder.path / "trace.json")
        if args.compute.torch_device.index is not None:
            torch.cuda.set_device(args.compute.torch_device)
        rng.seed_everything(self.args.seed)

    @property
    def step(self) -> int:
        """The number of finished training steps."""
        return self._progress.step

    def check_signals(self) -> None:
        """Raise on all ranks if one has had a signal. Call it only before a turn moves weights.

        A single process needs no such calls: there, the signal itself raises wherever it can.
        """
        if not self._alone and (number := max(ranks.gather(self._signal or 0))):
            self._signal = number
            raise Interrupted(number)

    @contextmanager
    def setup(self) -> Iterator[None]:
        """Time a model pass that is done up front. A signal raises inside, so that it can save."""

        def interrupt(number: int, frame: object) -> None:
            first, again = self._signal is None, number == self._signal == signal.SIGINT
            self._signal = number
            # A repeated SIGTERM must not skip the save.
            if again or (self._alone and (first or number == signal.SIGINT)):
                raise Interrupted(number)

        began = time.perf_counter()
        with handling(interrupt):
            yield
        self._setup_seconds = time.perf_counter() - began

    @contextmanager
    def resumable(
        self, inputs: Inputs, model: Transformer, optimizer: Optimizer, **state: Any
    ) -> Iterator[None]:
        """Restore the newest checkpoint, run the loop inside, and export `model` after it.

        Checkpoints hold all that `optimizer` trains, the data position, the random generators,
        and `state`: tensors, or dataclasses of JSON values, which are restored in place.
        """
        self._inputs, self._model, self._optimizer = inputs, model, optimizer
        self._tensors = {f"state.{k}": v for k, v in state.items() if isinstance(v, Tensor)}
        self._objects = {k: v for k, v in state.items() if not isinstance(v, Tensor)}
        with ExitStack() as stack:
            stack.callback(self._close)
            self._restore()
            self._report = Report(self.step, inputs.steps)
            stack.callback(self._report.close)
            stack.callback(self._profiler.stop)
            name, folder = self.args.run_name or self.folder.name, self.folder
            run_id = f"{self.started} {name}"
            self._trackers.start(folder.path, name, run_id, folder.flags, self.step)
            stack.callback(self._trackers.close)
            if self._setup_seconds is not None and self.step == 0:
                self._write({"step": 0, "setup_seconds": self._setup_seconds}, [])
            stack.enter_context(handling(self._on_signal))
            try:
                yield
            except BaseException as error:
                if ranks.all_stopped_by(error):
                    self._rescue()
                    ranks.first(stack.close)  # before another rank's exit ends this one
                raise
            self._finish()

    def steps(self) -> Iterator[int]:
        """1, 2, ... or on from the checkpoint. `log` ends each, so call it after all learning."""
        while self._begin_step():
            step = self.step + 1
            yield step
            if self.step < step:
                notify(f"Step {step} ended without run.log(stats), so it has no metrics.")
                self.log(Stats())

    def evaluation_due(self) -> bool:
        """Before the first step, after the last and every --eval-every; once each."""
        p = self._progress
        due = p.step in (0, self._inputs.steps) or _every(self.args.eval_every, p.step)
        possible = len(self._inputs.held_out) > 0 and not self._stopping.out_of_patience
        return due and possible and p.evaluated < p.step

    @contextmanager
    def evaluation(self, seed: int | None = None) -> Iterator[Stats]:
        """Log the Stats that are filled inside. What is drawn there does not affect training."""
        in_step, generators, stats = self._in_turn, rng.get_state(), Stats()
        if not in_step:
            self._begin_turn()
        if seed is not None:
            rng.seed_everything(seed % 2**32)
        self.evaluating, began = True, time.perf_counter()
        try:
            yield stats
            self._in_turn = False
            self._log_evaluation(stats, time.perf_counter() - began)
            self._in_turn = in_step
        finally:
            self.evaluating = False
            rng.set_state(generators)

    def unfinished(self) -> bool:
        """The loop of released scripts: begin a step or, if `evaluating`, an evaluation."""
        self.evaluating = self.evaluation_due()
        if not self.evaluating:
            return self._begin_step()
        self._begin_turn()
        rng.seed_everything((self.args.seed + 1) % 2**32)
        return True

    def _begin_turn(self) -> None:
        self._between_turns = self._snapshot()
        self._in_turn = True
        self.check_signals()
        if self._alone and self._signal is not None:
            raise Interrupted(self._signal)
        rng.set_state(self._rng)  # as the last step left them: trackers and uploads draw too
        self._began = time.perf_counter()

    def _begin_step(self) -> bool:
        """Whether one is left."""
        self._begin_turn()
        if self._stopping.out_of_patience or self.step >= self._inputs.steps:
            self._in_turn = False
            return False
        if self.step == self._first_step:
            ranks.first(self.folder.retire_final)
        warm = self.step == min(self._first_step + 1, self._inputs.steps - 1)
        if self.args.profile and warm and self._leads:
            self._profiler.start()
        take_phases()
        self._began = time.perf_counter()
        return True

    def log(self, stats: Stats) -> None:
        """End the step: record it, and save what is due."""
        self._in_turn = False
        record = self._log_evaluation if self.evaluating else self._log_step
        record(stats, time.perf_counter() - self._began)

    def _log_evaluation(self, stats: Stats, seconds: float) -> None:
        stats.merge_ranks()
        self._progress.evaluated = self.step
        numbers = {"rows": len(self._inputs.held_out), **stats.means(), "seconds": seconds}
        line = {"step": self.step} | {f"eval/{k}": v for k, v in numbers.items()}
        self._write(line, stats.samples)
        self._stopping.judge(self.step, numbers, self._export)

    def _log_step(self, stats: Stats, seconds: float) -> None:
        args, p = self.args, self._progress
        stats.merge_ranks()
        p.step += 1
        self._rng = rng.get_state()
        speed = {"tokens_per_second": round(stats.tokens / seconds, 1)} | peak_memory()
        line = {"step": p.step, "seconds": seconds} | stats.means() | take_phases() | speed
        self._write(line, stats.samples)
        self._profiler.end_step()
        if _every(args.export_every, p.step):
            self._export(self.folder.path / "exports" / step_name(p.step))
        overdue = 0 < args.save_minutes * 60 <= ranks.gather(time.monotonic() - self._saved_at)[0]
        if p.step == self._inputs.steps:
            self._save_last()
        elif overdue or _every(args.save_every, p.step):
            self._save(self._snapshot())
        elif _every(args.export_every, p.step):
            self._upload()

    def _write(self, line: dict[str, Any], samples: list[dict[str, Any]]) -> None:
        if not self._leads:
            return
        place = {"step": self.step, "split": "eval" if self.evaluating else "train"}
        self.folder.append("samples.jsonl", [place | sample for sample in samples])
        self.folder.append("metrics.jsonl", [line])
        self._report.line(line, samples, has_eval=len(self._inputs.held_out) > 0)
        self._trackers.log(line)

    # Checkpoints

    def _snapshot(self) -> dict[str, Any]:
        """All state but the tensors."""
        return {
            "progress": vars(self._progress) | self._stopping.state_dict(),
            "loader": self._inputs.loader.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "objects": {name: deepcopy(vars(obj)) for name, obj in self._objects.items()},
            "rng": self._rng,
            "log_sizes": self.folder.log_sizes(),
            "fingerprints": self._fingerprints,
            "reward_files": list(self._reward_files.values()),
        }

    def _restore(self) -> None:
        newest, sizes = ranks.first(self.folder.newest_checkpoint), {}
        self._rng = rng.get_state()
        reward_models, self._reward_files = self._inputs.reward_fingerprints()
        self._fingerprints = self._inputs.fingerprints | reward_models
        ranks.require_same(self._fingerprints, "give all nodes the same files")
        if newest is not None:
            state = checkpoint.read_state(newest)
            self._check_inputs(newest, state)
            progress, sizes = state["progress"], state["log_sizes"]
            self._progress = _Progress(progress["step"], progress["evaluated"])
            self._stopping.load_state_dict(progress)
            unsaved = ranks.first(self.folder.unsaved_step)
            for what, step in (newest, self.step), (f"final/, of step {unsaved},", unsaved):
                fits = step <= self._inputs.steps
                require(fits, f"{what} is past the end of the run; raise --steps or --epochs")
            tensors = self._optimizer.tensors() | self._tensors
            ranks.each(lambda: checkpoint.load_into(newest, tensors))
            self._inputs.loader.load_state_dict(state["loader"])
            self._optimizer.load_state_dict(state["optimizer"])
            for name, obj in self._objects.items():
                vars(obj).update(state["objects"][name])
            self._rng = state["rng"]
            notify(f"Resuming from {newest}.")
        self._first_step = self._saved_step = self.step
        self._saved_at = time.monotonic()
        ranks.first(self.folder.write_config)
        ranks.first(self.folder.cut_logs, sizes)
        self._upload(must=True)  # a wrong URL should fail now, not after hours

    def _check_inputs(self, newest: Path, state: dict[str, Any]) -> None:
        for name, fingerprint in self._fingerprints.items():
            if state["fingerprints"].get(name, fingerprint) != fingerprint:
                raise UsageError(
                    f"{name} has changed since {newest} was written; put it back, "
                    "or start a new run in another --out-dir"
                )
        before = state.get("reward_files", ())
        for (file, digest), old in zip(self._reward_files.items(), before, strict=False):
            if digest != old:  # not refused: it may be the fix for what ended the run
                notify(f"Warning: {file} has changed since {newest} was written.")

    def _save(self, state: dict[str, Any]) -> None:
        step, parent = state["progress"]["step"], self.folder.path / "checkpoints"
        if step == self._saved_step:  # at most an evaluation is newer, and that can run again
            return
        if cause := ranks.first(self._sync_logs):
            raise checkpoint.NotWritten(f"the logs in {self.folder.path} were not saved ({cause})")
        checkpoint.save(parent / step_name(step), self._optimizer.tensors() | self._tensors, state)
        self._saved_step, self._stopping.saved_best_step = step, state["progress"]["best_step"]
        ranks.first(self.folder.keep_checkpoints, self.args.keep)
        self._upload()
        self._saved_at = time.monotonic()

    def _sync_logs(self) -> str | None:
        """Why it failed, if it did. NFS may report a full disk only here."""
        try:
            self.folder.sync_logs()
        except OSError as error:
            return error.strerror or repr(error)
        return None

    def _save_last(self) -> None:
        """No training follows, so a failure is no reason to give up the model."""
        try:
            if not self._last_unsaved:
                self._save(self._snapshot())
        except checkpoint.NotWritten as error:
            self._last_unsaved = True
            notify(f"Warning: {error.what}. The model is exported all the same.")

    def _upload(self, must: bool = False) -> None:
        ranks.first(self.folder.upload, self.args.keep, must)

    def _weights_untouched(self) -> bool:
        return self._in_turn and self._optimizer.steps == self._between_turns["optimizer"]["steps"]

    def _on_signal(self, number: int, frame: object) -> None:
        """Give up the turn if it has not moved the weights yet; otherwise let it finish."""
        if number == self._signal == signal.SIGINT:
            self._in_turn = False
            raise Interrupted(number)
        first, self._signal = self._signal is None, number
        # A repeated SIGTERM must not skip the save, and ranks stop together, in `check_signals`.
        if first and self._alone and self._weights_untouched():
            raise Interrupted(number)

    def _rescue(self) -> None:
        if all(ranks.gather(self._weights_untouched())):
            self._in_turn = False
            if self._signal == signal.SIGINT:
                notify("Saving first; press Ctrl-C again to skip that.")
            try:
                self._save(self._between_turns)
            except Exception as error:  # must not hide why the run is ending
                notify(f"No last checkpoint: {error}")
                if self._last_unsaved:
                    self._rescue_model()
        if self._saved_step:
            place = self.folder.flags["out_dir"] or self.folder.path
            notify(f"Step {self._saved_step} is saved. To go on: --out-dir {place} --resume")

    def _rescue_model(self) -> None:
        """Training is over and has no checkpoint, and the last evaluation has failed too."""
        folder = self.folder.path / "exports" / step_name(self.step)
        try:
            self._export(folder)
            notify(f"The model of step {self.step} is in {folder}.")
            self._upload()
        except Exception as error:
            notify(f"No export either: {error}")

    # Exports

    def _export(self, folder: Path) -> None:
        with ranks.replacing(folder) as scratch:
            ranks.first(scratch.mkdir)
            source, tokenizer = self._inputs.models.model, self._inputs.tokenizer
            float32 = self.args.export_dtype == "float32"
            export(self._model, source, tokenizer, scratch, self._export_notes(), float32)

    def _export_notes(self) -> dict[str, Any]:
        """A model that learnt to judge steps keeps the text that ended them."""
        rows, separator = self._inputs.train, self.folder.flags.get("step_separator")
        if separator is None or self._model.lm_head is not None:
            return {}
        stepwise = any(len(rows[i].step_ends) > 1 for i in range(min(len(rows), 256)))
        return {"step_separator": separator} if stepwise else {}

    def _finish(self) -> None:
        self._profiler.stop()
        self._save_last()
        stopping, final = self._stopping, self.folder.path / "final"
        if best := ranks.first(stopping.best_model):
            with ranks.replacing(final) as scratch:
                ranks.first(shutil.copytree, best, scratch)
            which = f"The best model, of step {stopping.best_step},"
        else:
            self._export(final)
            if self._last_unsaved:  # no checkpoint tells `retire_final` of which step it is
                ranks.first((final / step_name(self.step)).touch)
            which = "The model"
        self._upload(must=True)
        early = f"Stopped early: {stopping.since_best} evaluations brought no new best. "
        copy = f" and {self.folder.remote.name}/final" if self.folder.remote else ""
        ending = f"{early if stopping.out_of_patience else ''}{which} is in {final}{copy}"
        unsaved = f"\nStep {self.step} has no checkpoint: see the warning above."
        self._report.summary(self.step, ending + unsaved * self._last_unsaved)


def _every(interval: int, step: int) -> bool:
    return interval > 0 and step % interval == 0
