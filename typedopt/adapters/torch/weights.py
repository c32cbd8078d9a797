"""Know what the model holds: the training weights, the evaluation point, or the user's own."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping

import attrs
import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from typedopt.adapters.torch import private, sharding, subclasses
from typedopt.adapters.torch.fingerprints import ABSENT, ANY, LOST, fingerprint, is_same, may_match
from typedopt.adapters.torch.model import Hook, Model
from typedopt.adapters.torch.sentry import Sentry
from typedopt.arrays.torch import inference_mode
from typedopt.backends import interrupts


class _Holds(enum.Enum):
    TRAINING = enum.auto()
    POINT = enum.auto()
    UNKNOWN = enum.auto()


@attrs.define
class Memo:
    """What is known of a parameter that does not simply hold its training weights.

    Attributes:
        trained: The fingerprint of the weights that the state belongs to.
        shown: That of the evaluation point which took their place.
        kept: Those weights, if one did.
        loaded: Whether it came from a state dict, so that the model's own may be yet to come.
        other: The fingerprint of other weights that were loaded. No change of dtype brings the
            former ones back.
    """

    trained: int = ABSENT
    shown: int = ABSENT
    kept: torch.Tensor | None = None
    loaded: bool = False
    other: int = ABSENT
    holds: _Holds = _Holds.UNKNOWN

    def identify(self, now: int) -> _Holds:
        """Return what a fingerprint is of."""
        if may_match(now, self.other):
            return _Holds.UNKNOWN
        # A checkpoint's weights must not replace the model's merely because nothing can be told.
        match = functools.partial(may_match, now, unsure=not self.loaded or self.kept is None)
        if not is_same(now, self.trained) and self.kept is not None and match(self.shown):
            return _Holds.POINT
        return _Holds.TRAINING if match(self.trained) else _Holds.UNKNOWN


type _Writes = Iterator[tuple[torch.Tensor, torch.Tensor]]
type Packed = tuple[bool, dict[torch.Tensor, Memo], dict[str, torch.Tensor]]


class Weights:
    """Swaps the evaluation point in and out, and notices loads.

    Nothing is forgotten before the next step, so weights may be loaded and then loaded back, and
    the model and the optimizer in either order.

    Attributes:
        evaluating: Whether the model is meant to hold the evaluation point.
        remembers: Whether the state holds something of the weights.
        memos: What is known of parameters since the last step.
        kept_buffers: The buffers that go with the training weights, while those are kept.
    """

    def __init__(self, model: Model) -> None:
        self.evaluating = self.remembers = False
        self.memos: dict[torch.Tensor, Memo] = {}
        self.kept_buffers: dict[str, torch.Tensor] = {}
        self.sentry: Sentry | None = None
        self._model = model
        self._params: set[torch.Tensor] = set()
        self._hooked = self._buffers_due = False
        self._backward_hooks: list[RemovableHandle] = []

    def follow(self, params: Iterable[torch.Tensor], *, remembers: bool) -> None:
        """Watch the parameters that a new state is for."""
        self._notice()
        self.remembers, self._params = remembers, set(params := list(params))
        if remembers or self.memos:
            self._hooked = self._model.watch(self._before_load, self._after_load)
        self.sentry = Sentry(params) if remembers and not self._hooked else None

    def _before_load(self, module: nn.Module) -> None:
        sharding.drop_gathered_copies(module)
        for param in module.parameters(recurse=False):
            if param in self.memos or (self.remembers and param in self._params):
                self._doubt(param)

    def _after_load(self, _: nn.Module) -> None:
        self._buffers_due = bool(self.kept_buffers)
        self._identify(after_load=True)
        if not self.evaluating:
            self.restore()

    def watch_backward(self) -> None:
        """Take a backward pass at the evaluation point as a sign that something may train it."""
        self.unwatch_backward()
        hook = Hook(self._after_backward)
        for param, memo in self.memos.items():
            if memo.holds is _Holds.POINT and param.requires_grad:
                register: Callable[..., RemovableHandle] = param.register_post_accumulate_grad_hook
                self._backward_hooks.append(register(hook))

    def unwatch_backward(self) -> None:
        """Undo `watch_backward`."""
        while self._backward_hooks:
            self._backward_hooks.pop().remove()

    def _after_backward(self, param: torch.Tensor) -> None:
        if (memo := self.memos.get(param)) and memo.holds is _Holds.POINT:
            self._doubt(param)

    def _doubt(self, param: torch.Tensor) -> None:
        """Take fingerprints of a parameter that may be written from now on."""
        memo = self.memos.get(param) or Memo(fingerprint(param))
        if memo.holds is _Holds.POINT:
            memo = attrs.evolve(self.memo_of(param), loaded=memo.loaded)
        memo.holds, memo.other = _Holds.UNKNOWN, ABSENT
        self.memos[param] = memo

    def _notice(self) -> None:
        written, is_load = self.sentry.written() if self.sentry else ((), False)
        for param in written:
            memo = self.memos.get(param)
            if memo and (
                memo.holds is _Holds.UNKNOWN
                or memo.identify(fingerprint(param)) is not _Holds.UNKNOWN
            ):
                memo.holds = _Holds.UNKNOWN
            elif is_load:
                self.memos[param] = Memo(LOST)

    def _identify(self, *, after_load: bool = False) -> set[_Holds]:
        self._notice()
        for param, memo in self.memos.items():
            if memo.holds is _Holds.UNKNOWN:
                memo.holds = memo.identify(now := fingerprint(param))
                if after_load and memo.holds is _Holds.UNKNOWN and now != ANY:
                    memo.other = now
        return {memo.holds for memo in self.memos.values()}

    def restore(self, *, evaluating: bool = False) -> None:
        """Put the training weights wherever the model holds their evaluation point."""
        found = self._identify()
        with interrupts.deferred(), inference_mode(enabled=False):
            subclasses.write(self._giving_back())
            if self._buffers_due and _Holds.UNKNOWN not in found:
                subclasses.write(self._to_buffers(self.kept_buffers))
                self._buffers_due = False
            if not self.memos:
                self.kept_buffers = {}
            if not evaluating:
                self.unwatch_backward()
            self.evaluating = evaluating
            self._accept()

    def _giving_back(self) -> _Writes:
        for param, memo in list(self.memos.items()):
            if memo.holds is _Holds.POINT and memo.kept is not None:
                yield param, memo.kept
                memo.holds = _Holds.TRAINING
            if memo.holds is _Holds.TRAINING and not memo.loaded:
                del self.memos[param]

    def _to_buffers(self, values: Mapping[str, torch.Tensor]) -> _Writes:
        for name, value in values.items():
            buffer = self._model.buffers[name]
            tensor = buffer.tensor()
            if tensor is not None and tensor.shape == value.shape and not tensor.is_inference():
                yield tensor, value
            else:
                buffer.holder[buffer.key] = value.clone()

    def _accept(self) -> None:
        sharding.drop_gathered_copies()
        if self.sentry:
            self.sentry.accept()

    def show(
        self,
        params: Mapping[str, torch.Tensor],
        point: Callable[[], dict[str, torch.Tensor]],
    ) -> None:
        """Put the evaluation point in some parameters and in the buffers.

        Weights that the user has loaded are their own evaluation point.
        """
        if not (self.evaluating and self._identify() == {_Holds.POINT}):
            self.restore(evaluating=self.evaluating)
            with inference_mode(enabled=False), torch.no_grad():
                self._swap(params, point() if params else {})
        for param, memo in self.memos.items():
            if memo.holds is _Holds.POINT and not self._hooked:
                if memo.shown == ABSENT:
                    self._doubt(param)
                memo.holds = _Holds.UNKNOWN

    def _swap(self, params: Mapping[str, torch.Tensor], point: dict[str, torch.Tensor]) -> None:
        foreign = {param for param, memo in self.memos.items() if memo.holds is _Holds.UNKNOWN}
        with interrupts.deferred():
            self.evaluating = True
            try:
                if params and not foreign:
                    self.kept_buffers, self._buffers_due = self.copied_buffers(), True
                    names = self.kept_buffers.keys() & point.keys()
                    subclasses.write(self._to_buffers({name: point.pop(name) for name in names}))
                subclasses.write(
                    (self._keep(param), point.pop(name))
                    for name, param in params.items()
                    if param not in foreign
                )
            finally:
                self._accept()

    def _keep(self, param: torch.Tensor) -> torch.Tensor:
        self.memos[param] = Memo(kept=param.detach().clone(), holds=_Holds.POINT)
        return param

    def copied_buffers(self) -> dict[str, torch.Tensor]:
        """Copy the buffers that evaluation may change: statistics, and counts of batches."""
        return {
            name: tensor.detach().clone()
            for name, buffer in self._model.buffers.items()
            if type(tensor := buffer.tensor()) is torch.Tensor
            and (tensor.is_floating_point() or not tensor.ndim)
        }

    def before_step(self) -> set[torch.Tensor]:
        """Return the parameters that hold other weights than those which the state belongs to."""
        if self.evaluating:
            raise RuntimeError(
                "a step inside eval_params() or after optimizer.eval() would be undone; "
                "call optimizer.train() before the forward pass"
            )
        self._notice()
        if not self.memos:
            return set()
        if _Holds.POINT in self._identify():
            raise RuntimeError(
                "the loaded model holds the evaluation point, so the gradients are not those of "
                "the training weights; call optimizer.train() once both have been loaded"
            )
        return {param for param, memo in self.memos.items() if memo.holds is _Holds.UNKNOWN}

    def forget(self) -> None:
        """Take the model's weights for the training weights."""
        self.memos, self.kept_buffers, self._buffers_due = {}, {}, False

    def memo_of(self, param: torch.Tensor) -> Memo:
        """Return all that a checkpoint needs to know of a parameter."""
        memo = self.memos.get(param)
        if memo and memo.holds is _Holds.POINT and memo.kept is not None:
            if memo.kept.dtype != param.dtype:
                return Memo(fingerprint(memo.kept.to(param.dtype)), fingerprint(param), memo.kept)
            return Memo(memo.trained or fingerprint(memo.kept), fingerprint(param), memo.kept)
        if memo and (memo.holds is _Holds.UNKNOWN or memo.trained == ANY):
            return attrs.evolve(memo)
        return Memo(fingerprint(param))

    def saved(
        self, params: Iterable[torch.Tensor]
    ) -> tuple[dict[torch.Tensor, Memo], dict[str, torch.Tensor]]:
        """Return the memos and the buffers for a checkpoint."""
        self._notice()
        memos = {p: self.memo_of(p) for p in params if self.remembers or p in self.memos}
        for param, memo in memos.items():
            if private.is_flattened(param):  # Its checkpoints want equal numbers on all ranks.
                memo.trained, memo.shown = ANY, ABSENT if memo.kept is None else ANY
        return memos, self.kept_buffers if self._buffers_due else {}

    def adopt(self, memos: dict[torch.Tensor, Memo], buffers: dict[str, torch.Tensor]) -> None:
        """Take the memos and the buffers of a checkpoint."""
        if not (self.remembers or any(memo.kept is not None for memo in memos.values())):
            # A state for lazy parameters has not shown yet whether it remembers.
            memos = {param: memo for param, memo in memos.items() if is_lazy(param)}
        self.memos, self.kept_buffers, self._buffers_due = memos, buffers, bool(buffers)
        if memos:
            self._hooked = self._model.watch(self._before_load, self._after_load)

    def packed(self) -> Packed:
        """Return what a copy of the optimizer needs. It will have no hooks to rely on."""
        self._notice()
        memos = {param: self.memo_of(param) for param in self.memos}
        return self.evaluating, memos, self.kept_buffers if self._buffers_due else {}

    def unpack(self, packed: Packed) -> None:
        """Take what `packed` returned."""
        self.evaluating = packed[0]
        self.adopt(*packed[1:])
