"""Compiles a formula to a sequence of torch calls, minimizing calls and allocations."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..constants import get_constant
from ..expr import Expr, as_expr
from ..program import Program
from .axis_pairing import merge_symmetric_pairs

_BOOLEAN_OPS = {
    '<': 'lt', '<=': 'le', '==': 'eq', '!=': 'ne',
    '&': 'logical_and', '|': 'logical_or', '~': 'logical_not',
}  # fmt: skip
_ARITHMETIC_OPS = {'+': 'add', '-': 'sub', '*': 'mul', '/': 'div'}
_PAIR_OPS = {
    'pair': 'torch.stack(({}, {}))',
    'flip': '{}.flip(0)',
    'first': '{}[0]',
    'second': '{}[1]',
}
_PAIR_BIT = 1 << 8  # the bit of `broadcast_mask` for the pair dimension


InputSpec = tuple[int, torch.dtype | None]  # a broadcast mask and a dtype; None for a Python float


class RegisterSpec(NamedTuple):
    broadcast_mask: int  # one bit per dimension of size greater than 1
    dtype: torch.dtype


class _Instruction(NamedTuple):
    code: str  # with {} for each argument, and {out} where it can write into a given tensor
    args: Sequence[int]  # registers
    result: int


def _format_registers(registers: Iterable[int]) -> str:
    return ', '.join(f'v{register}' for register in registers)


def threshold_to_zero(
    value: Tensor, key: Tensor, limit: float, out: Tensor | None = None
) -> Tensor:
    """`where(key <= limit, 0, value)`, as ReLU's gradient: one fast call on any device."""
    if out is None or not out.is_cpu:  # other devices cache memory, and may lack the out variant
        return torch.ops.aten.threshold_backward.default(value, key, limit)
    return torch.ops.aten.threshold_backward.grad_input(value, key, limit, grad_input=out)


class Plan:
    """A `Program`, compiled for inputs of the given specs. Each value has an indexed register.

    `run(*inputs)` returns the outputs. Output k may alias an input or a shared constant unless
    `is_new[k]`.
    """

    def __init__(self, program: Program, device: torch.device, *inputs: InputSpec) -> None:
        is_double = any(dtype == torch.float64 for _, dtype in inputs)
        self.dtype = torch.float64 if is_double else torch.float32
        self._device = device
        self._specs = [RegisterSpec(mask, dtype or self.dtype) for mask, dtype in inputs]
        self._scope: dict[str, Any] = dict(torch=torch, inf=math.inf, nan=math.nan)
        self._scope |= dict(dtype=self.dtype, threshold_to_zero=threshold_to_zero)
        self._instructions: list[_Instruction] = []
        self._registers: dict[Expr | int, int] = {}  # by node; by register for its float cast
        self._view_bases: dict[int, int] = {}
        roots = merge_symmetric_pairs(program.outputs, program.symmetric_pairs)
        outputs = list(map(self._lower_as_float, roots))
        allocated = {call.result for call in self._instructions} - self._view_bases.keys()
        self.is_new = [x in allocated and outputs.count(x) == 1 for x in outputs]
        body = [*self._generate_statements(outputs), f'return [{_format_registers(outputs)}]']
        signature = f'def run({_format_registers(range(len(inputs)))}):'
        exec('\n    '.join([signature, *body]), self._scope)
        self.run: Callable[..., list[Tensor]] = self._scope['run']

    def _generate_statements(self, outputs: list[int]) -> Iterator[str]:
        """Each instruction overwrites a dead tensor of the same spec, if there is one."""
        uses = [*(call.args for call in self._instructions), outputs]
        last_use = {self._view_bases.get(x, x): i for i, args in enumerate(uses) for x in args}
        expiring, free = defaultdict(list), defaultdict(list)
        for _, _, result in self._instructions:
            if result not in self._view_bases and self._specs[result].broadcast_mask:
                expiring[last_use[result]].append(result)
        for index, (code, args, result) in enumerate(self._instructions):
            for register in expiring[index]:
                free[self._specs[register]].append(register)
            candidates = free[self._specs[result]]
            reused = [candidates.pop()] if '{out}' in code and candidates else []
            out = f', out={_format_registers(reused)}' if reused else ''
            yield f'v{result} = ' + code.format(*(f'v{register}' for register in args), out=out)
            # Keep two free tensors per spec. More would only raise the peak memory.
            if dead := reused + [pool.pop(0) for pool in free.values() for _ in pool[2:]]:
                yield f'del {_format_registers(dead)}'

    def _emit_code(self, code: str, args: Sequence[int], spec: RegisterSpec) -> int:
        self._instructions.append(_Instruction(code, args, len(self._specs)))
        self._specs.append(spec)
        return len(self._specs) - 1

    def _emit_call(
        self, function: str, *args: int, options: str = '', is_bool: bool = False
    ) -> int:
        code = f'{function}({", ".join(["{}"] * len(args))}{options}{{out}})'
        mask = reduce(or_, (self._specs[register].broadcast_mask for register in args))
        dtype = torch.bool if is_bool else self.dtype
        return self._emit_code(code, args, RegisterSpec(mask, dtype))

    def _lower(self, node: Expr) -> int:
        if node not in self._registers:
            self._registers[node] = self._lower_node(node)
        return self._registers[node]

    def _lower_as_float(self, node: Expr) -> int:
        register = self._lower(node)
        if self._specs[register].dtype != self.dtype and register not in self._registers:
            spec = self._specs[register]._replace(dtype=self.dtype)
            self._registers[register] = self._emit_code('{}.to(dtype)', [register], spec)
        return self._registers.get(register, register)

    def _lower_promotable(self, node: Expr) -> int:
        """Next to a float operand, an integer or a mask is promoted without an explicit cast."""
        register = self._lower(node)
        is_float = self._specs[register].dtype.is_floating_point
        return self._lower_as_float(node) if is_float else register

    def _lower_node(self, node: Expr) -> int:
        op, args = node.op, node.args
        if op in ('input', 'number'):  # the inputs of a hoisted program are its scalars
            return int(node.value)
        if op == 'constant':
            self._scope[f'v{len(self._specs)}'] = get_constant(node.value, self.dtype, self._device)
            self._specs.append(RegisterSpec(0, self.dtype))
            return len(self._specs) - 1
        if op in _PAIR_OPS:
            return self._lower_pair_op(op, [self._lower(arg) for arg in args])
        if op in _BOOLEAN_OPS:
            registers = list(map(self._lower_promotable, args))
            is_mask = self._specs[registers[0]].dtype == torch.bool
            if op == '!=' and is_mask and args[1].equals_constant(0):
                return registers[0]
            return self._emit_call(f'torch.{_BOOLEAN_OPS[op]}', *registers, is_bool=True)
        if op == 'where':
            return self._lower_where(*args)
        if (fused := self._lower_multiply_add(node)) is not None:
            return fused
        if op == '*':
            registers = list(map(self._lower_promotable, args))
            if any(self._specs[register].dtype == self.dtype for register in registers):
                return self._emit_call('torch.mul', *registers)
        registers = list(map(self._lower_as_float, args))
        if op == 'softplus':  # it returns x above the threshold, which is exact from 40 on
            return self._emit_call('torch.nn.functional.softplus', *registers, options=', 1, 40')
        return self._emit_call(f'torch.{_ARITHMETIC_OPS.get(op, op)}', *registers)

    def _lower_pair_op(self, op: str, registers: list[int]) -> int:
        mask, dtype = self._specs[registers[0]]
        is_view = op in ('first', 'second')
        mask = mask ^ _PAIR_BIT if is_view else mask | _PAIR_BIT
        result = self._emit_code(_PAIR_OPS[op], registers, RegisterSpec(mask, dtype))
        if is_view:
            self._view_bases[result] = registers[0]
        return result

    def _lower_where(self, condition: Expr, if_true: Expr, if_false: Expr) -> int:
        if if_true.equals_constant(1) and if_false.equals_constant(0):
            return self._lower(condition)  # a consumer casts it if necessary
        is_threshold = condition.op == '<=' and condition.args[1].op == 'constant'
        if is_threshold and if_true.equals_constant(0):
            key, limit = condition.args
            registers = self._lower_as_float(if_false), self._lower_as_float(key)
            return self._emit_call('threshold_to_zero', *registers, options=f', {limit.value}')
        branches = self._lower_as_float(if_true), self._lower_as_float(if_false)
        return self._emit_call('torch.where', self._lower(condition), *branches)

    def _split_factors(self, node: Expr, scale: float = 1) -> tuple[float, list[Expr]]:
        """Split `node` into a constant and one or two factors, unless it is already computed."""
        if node in self._registers or node.op not in ('*', 'neg'):
            return scale, [node]
        if node.op == 'neg':
            return self._split_factors(node.args[0], -scale)
        for factor, other in node.args, node.args[::-1]:
            if factor.op == 'constant':
                return self._split_factors(other, scale * factor.value)
        return scale, list(node.args)

    def _lower_multiply_add(self, node: Expr) -> int | None:
        """Lower `base + scale * a * b` to one call. Returns None if `node` does not match."""
        if node.op in ('*', 'neg'):
            base = as_expr(0)
            scale, factors = self._split_factors(node)
            if scale == 1 or len(factors) == 1:
                return None
        elif node.op in ('+', '-'):
            base, term = node.args
            if node.op == '+' and base.op == '*':
                base_factors, term_factors = (self._split_factors(arg)[1] for arg in node.args)
                if len(base_factors) >= len(term_factors):
                    base, term = term, base
            scale, factors = self._split_factors(term, 1 if node.op == '+' else -1)
        else:
            return None
        registers = map(self._lower_as_float, (base, *factors))
        if len(factors) == 1:
            return self._emit_call('torch.add', *registers, options=f', alpha={scale}')
        return self._emit_call('torch.addcmul', *registers, options=f', value={scale}')
