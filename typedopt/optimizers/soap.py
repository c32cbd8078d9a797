"""SOAP."""

from __future__ import annotations

import functools
import math
from typing import final

import attrs

from typedopt import ops, rules
from typedopt.optimizers import matrices
from typedopt.optimizers.matrices import Shape, as_leaves, as_matrices
from typedopt.rules import Algebra, Matrix, Optimizer, P, Role, Step, Tensor


@attrs.frozen(eq=False)
class SOAPState(rules.State[P, "SOAP"]):
    """Adam's moments in the rotated space; L, R and their bases, empty for too long a side."""

    m: P
    v: P
    left: P
    right: P
    left_basis: P
    right_basis: P
    roles: rules.Roles


@final
@attrs.frozen(kw_only=True)
class SOAP(Optimizer):
    """Vyas et al., "SOAP: Improving and Stabilizing Shampoo using Adam", 2024.

        G′ = Q_Lᵀ·G·Q_R
        m ← β1·m + (1 − β1)·G′       v ← β2·v + (1 − β2)·G′²
        θ ← θ − lr·√(1 − β2^t)/(1 − β1^t)·Q_L·(m/(√v + eps))·Q_Rᵀ
        θ ← θ − lr·weight_decay·θ
        L ← β·L + (1 − β)·G·Gᵀ       R ← β·R + (1 − β)·Gᵀ·G

    As in the authors' code, a leaf's first gradient moves nothing: it only gives L, R and their
    eigenvectors Q, and t counts from the second. Vectors and scalars are not rotated.

    Attributes:
        shampoo_beta: β, if it is not `beta2`.
        precondition_frequency: After every so many steps, each Q takes one step of the power
            iteration, and the moments are carried over to it.
        max_precondition_dim: A longer side is not rotated. A side of length n costs 2·n² of state.
        layout: As in `Muon`. By default each leaf's axes are found.
        batch_axes: As in `Muon`. Each matrix of a stack has its own L and R.
    """

    lr: rules.NonNegative = 3e-3
    beta1: rules.Decay = 0.95
    beta2: rules.Decay = 0.95
    eps: rules.NonNegative = 1e-8
    weight_decay: rules.NonNegative = 1e-2
    shampoo_beta: rules.Decay | None = None
    precondition_frequency: rules.Period = 10
    max_precondition_dim: int = 10_000
    layout: matrices.Layout = "auto"
    batch_axes: matrices.BatchAxes = attrs.field(
        default=(), converter=matrices.batch_axes, metadata=rules.BY_PATTERN
    )
    exclude_from_weight_decay: rules.Patterns = ()

    def validate(self) -> None:
        matrices.require_positive_integer(self, "max_precondition_dim")

    def init(self, params: P) -> SOAPState[P]:
        shapes = rules.shapes_in(params)
        roles = rules.roles_in(
            self, params, lambda name, role: self._role(name, shapes[name], role)
        )

        def squares(side: int) -> P:
            def square(name: str, leaf: P) -> P:
                shape, role = shapes[name], self._rotated_as(name, shapes[name], roles.of(name))
                batch = role.batch_axes if role else 0
                own = role and (*shape[:batch], *[self._sides(shape, role)[side]] * 2)
                return rules.shaped_like(leaf, lambda _: own, lambda _: batch)

            return rules.per_leaf(params, square)

        zeros, left, right = rules.zeros_like(params), squares(0), squares(1)
        return SOAPState(zeros, zeros, left, right, left, right, roles)

    def _role(self, name: str, shape: Shape, role: Role) -> Role:
        return matrices.laid_out(role, name, shape, self.layout, self.batch_axes)

    def _rotated_as(self, name: str, shape: Shape, role: Role) -> Role | None:
        """Return the role that gives a leaf's axes, or None if neither side is rotated."""
        role = self._role(name, shape, role)._replace(kind="hidden")
        return (
            role if matrices.has_matrices(shape, role) and any(self._sides(shape, role)) else None
        )

    def _sides(self, shape: Shape, role: Role) -> Shape:
        """Return the widths of L and R."""
        sides = matrices.matrices_of(shape, role).sides
        return tuple(n if n <= self.max_precondition_dim else 0 for n in sides)

    def remark(self, name: str, shape: Shape, role: Role) -> str:
        """Tell `describe` how a leaf is read."""
        found = self._rotated_as(name, shape, role)
        return str(matrices.matrices_of(shape, found)) if found else "not rotated"

    def rule(
        self, grad: Tensor, state: SOAPState[Tensor], param: Tensor, step: Step
    ) -> tuple[SOAPState[Tensor], Tensor]:
        lr, beta1, beta2, eps = step.values(self.lr, self.beta1, self.beta2, self.eps)
        t, role = step.t - 1, step.by_role(state.roles, self._rotated_as)
        grams, bases = (state.left, state.right), (state.left_basis, state.right_basis)
        on_matrices = functools.partial(ops.on_arrays, batch_axes=role.batch_axes if role else 0)
        rotated = on_matrices(_rotated, grad, *bases, role)[0] if role else grad
        rotated *= t > 0  # A product, so that a NaN in the first gradient shows.
        m = beta1 * state.m + (1 - beta1) * rotated
        v = beta2 * state.v + (1 - beta2) * rotated * rotated
        direction = m / (ops.sqrt(v) + ops.where(t > 0, eps, 1))
        slots: tuple[Tensor, ...] = (m, v, *grams, *bases)
        if role:
            (direction,) = on_matrices(_unrotated, direction, *bases, role)
            slots = self._preconditioned(grad, slots, role, step)
        rate = ops.where(t > 0, lr * ops.sqrt(1 - beta2**t) / (1 - beta1**t), 0)
        # The decay follows the move. Its share of the move is no decay to a wrapper, though.
        decay = (t > 0) * lr * rules.weight_decay(self, step)
        m, v, left, right, left_basis, right_basis = slots
        state = SOAPState(m, v, left, right, left_basis, right_basis, state.roles)
        return state, param - ((1 - decay) * rate * direction + decay * param)

    def _preconditioned(
        self, grad: Tensor, slots: tuple[Tensor, ...], role: Role, step: Step
    ) -> tuple[Tensor, ...]:
        m, v, left, right, *bases = slots
        decay = self.beta2 if self.shampoo_beta is None else self.shampoo_beta
        (beta, period), t = step.values(decay, self.precondition_frequency), step.t - 1
        on_matrices = functools.partial(ops.on_arrays, batch_axes=role.batch_axes)
        grams = on_matrices(_grams, grad, left, right, beta, role, otherwise=(left, right))
        first = on_matrices(_eigenvectors, *grams, otherwise=tuple(bases), when=t == 0)
        arguments, due = (m, v, *grams, *bases, role), (t > 0) & (t % period == 0)
        m, v, *bases = on_matrices(_refreshed, *arguments, otherwise=(m, v, *first), when=due)
        return (m, v, *grams, *bases)


def _stacked(algebra: Algebra, squares: Matrix) -> Matrix:
    """Merge the axis of leaves with those of their batch."""
    return algebra.reshape(squares, (math.prod(squares.shape[:-2]), *squares.shape[-2:]))


def _between(algebra: Algebra, left: Matrix, leaves: Matrix, right: Matrix, role: Role) -> Matrix:
    """Multiply by a matrix on each side, unless it is empty."""
    x = as_matrices(algebra, leaves, role)
    x = _stacked(algebra, left) @ x if left.shape[-1] else x
    x = x @ _stacked(algebra, right) if right.shape[-1] else x
    return as_leaves(algebra, x, leaves.shape, role)


@Algebra.portable
def _rotated(algebra: Algebra, x: Matrix, left: Matrix, right: Matrix, role: Role) -> tuple[Matrix]:
    return (_between(algebra, algebra.transpose(left), x, right, role),)


@Algebra.portable
def _unrotated(
    algebra: Algebra, x: Matrix, left: Matrix, right: Matrix, role: Role
) -> tuple[Matrix]:
    return (_between(algebra, left, x, algebra.transpose(right), role),)


# The eigenvectors of a singular L or R depend on its last bits, so these are the library's plain
# products: neither a replay nor `symmetric_product` rounds as those do.
@Algebra.on_stacks
def _grams(
    algebra: Algebra, grad: Matrix, left: Matrix, right: Matrix, beta: float, role: Role
) -> tuple[Matrix, ...]:
    def averaged(gram: Matrix, x: Matrix, y: Matrix) -> Matrix:
        if not gram.shape[-1]:
            return gram
        new = algebra.reshape(x @ y, gram.shape)
        new *= 1 - beta
        new += beta * gram
        return new

    g = as_matrices(algebra, grad, role)
    transposed = algebra.transpose(g)
    return averaged(left, g, transposed), averaged(right, transposed, g)


@Algebra.on_stacks
def _eigenvectors(algebra: Algebra, *grams: Matrix) -> tuple[Matrix, ...]:
    return tuple(algebra.eigenvectors(-gram) if gram.shape[-1] else gram for gram in grams)


@Algebra.on_stacks
def _refreshed(
    algebra: Algebra,
    m: Matrix,
    v: Matrix,
    left: Matrix,
    right: Matrix,
    left_basis: Matrix,
    right_basis: Matrix,
    role: Role,
) -> tuple[Matrix, ...]:
    """Return the moments and the bases after a power iteration, sorted by eigenvalue."""
    v, bases = as_matrices(algebra, v, role), [left_basis, right_basis]
    m = _unrotated(algebra, m, left_basis, right_basis, role)[0]
    for side, gram in enumerate((left, right)):
        if gram.shape[-1]:
            basis = _stacked(algebra, bases[side])
            product = _stacked(algebra, gram) @ basis
            order = algebra.argsort(-algebra.sum(basis * product, 1))
            v = algebra.take_along_axis(v, order[:, None] if side else order[..., None], 1 + side)
            basis = algebra.orthonormalized(algebra.take_along_axis(product, order[:, None], 2))
            bases[side] = algebra.reshape(basis, gram.shape)
    v = as_leaves(algebra, v, m.shape, role)
    return (*_rotated(algebra, m, bases[0], bases[1], role), v, *bases)
