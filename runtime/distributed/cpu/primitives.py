"""Atomics, raw memory and system calls for numba code. Addresses are plain integers."""

import platform
import sys
import time
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

NO_FUTEX = -1

_I16, _I32, _I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
_MONOTONIC = time.CLOCK_MONOTONIC


def futex_call() -> int:
    """The number of the futex system call here, or NO_FUTEX."""
    numbers = {"x86_64": 202, "aarch64": 98, "riscv64": 98, "ppc64le": 221}
    return numbers.get(platform.machine(), NO_FUTEX) if sys.platform == "linux" else NO_FUTEX


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    # Linking by name keeps this process's addresses out of the cached code.
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


@intrinsic
def atomic_load(_: Any, address: Any) -> Any:
    """Read a 32-bit word, sequentially consistent."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(args[0], _I32.as_pointer()), "seq_cst", 4)

    return types.int32(types.int64), build


@intrinsic
def atomic_add(_: Any, address: Any, amount: Any) -> Any:
    """Add to a 32-bit word, sequentially consistent and wrapping. Gives the old value."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = builder.inttoptr(args[0], _I32.as_pointer())
        return builder.atomic_rmw("add", word, builder.trunc(args[1], _I32), "seq_cst")

    return types.int32(types.int64, types.int64), build


@intrinsic
def float_pointer(_: Any, address: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], ir.FloatType().as_pointer())

    return types.CPointer(types.float32)(types.int64), build


@intrinsic
def word_pointer(_: Any, address: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], _I64.as_pointer())

    return types.CPointer(types.int64)(types.int64), build


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start reading a line into the outer caches."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        line, read, outer, data = builder.inttoptr(args[0], cgutils.voidptr_t), 0, 2, 1
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), line, *map(_I32, (read, outer, data)))

    return types.void(types.int64), build


@intrinsic
def half_pointer(_: Any, address: Any) -> Any:
    """To the bits of bfloat16 values."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], _I16.as_pointer())

    return types.CPointer(types.uint16)(types.int64), build


@intrinsic
def narrow(_: Any, value: Any) -> Any:
    """The bits of the nearest bfloat16, with ties to even."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(args[0], _I32)
        odd = builder.and_(builder.lshr(bits, _I32(16)), _I32(1))
        rounded = builder.lshr(builder.add(builder.add(bits, _I32(0x7FFF)), odd), _I32(16))
        # The carry could turn a NaN into an infinity or a zero.
        is_nan = builder.fcmp_unordered("uno", args[0], args[0])
        return builder.trunc(builder.select(is_nan, _I32(0x7FC0), rounded), _I16)

    return types.uint16(types.float32), build


@intrinsic
def widen(_: Any, half: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(builder.shl(builder.zext(args[0], _I32), _I32(16)), ir.FloatType())

    return types.float32(types.uint16), build


@intrinsic
def copy(_: Any, target: Any, source: Any, nbytes: Any) -> Any:
    """Copy between ranges that do not overlap."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to, start = (builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2])
        cgutils.raw_memcpy(builder, to, start, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), build


@intrinsic
def nanoseconds(_: Any) -> Any:
    """The monotonic clock."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        timespec = cgutils.alloca_once(builder, _I64, size=2)
        _call(builder, "clock_gettime", _I32, _I32(_MONOTONIC), timespec)
        whole, part = (builder.load(builder.gep(timespec, [_I32(field)])) for field in (0, 1))
        return builder.add(builder.mul(whole, _I64(10**9)), part)

    return types.int64(), build


@intrinsic
def relax(_: Any) -> Any:
    """Tell the core that this is a spin loop, so that it favours its other hardware thread."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if platform.machine() == "x86_64":
            _call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void(), build


@intrinsic
def yield_core(_: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _call(builder, "sched_yield", _I32)

    return types.void(), build


@intrinsic
def sleep(_: Any, microseconds: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _call(builder, "usleep", _I32, builder.trunc(args[0], _I32))

    return types.void(types.int64), build


@intrinsic
def futex(_: Any, call: Any, address: Any, operation: Any, value: Any) -> Any:
    """A futex operation with no timeout. `call` comes from `futex_call`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(_I64, [_I64], var_arg=True)
        syscall = cgutils.get_or_insert_function(builder.module, kind, "syscall")
        builder.call(syscall, [*args, _I64(0)])

    return types.void(types.int64, types.int64, types.int64, types.int64), build


def _socket_call(name: str) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        link, buffer = builder.trunc(args[0], _I32), builder.inttoptr(args[1], cgutils.voidptr_t)
        return _call(builder, name, _I64, link, buffer, args[2], _I32(0))

    return types.int64(types.int64, types.int64, types.int64), build


@intrinsic
def send(_: Any, link: Any, address: Any, nbytes: Any) -> Any:
    """The bytes that a socket took, or -1."""
    return _socket_call("send")


@intrinsic
def receive(_: Any, link: Any, address: Any, nbytes: Any) -> Any:
    """The bytes that a socket gave, 0 at its end, or -1."""
    return _socket_call("recv")


@intrinsic
def poll(_: Any, address: Any, count: Any) -> Any:
    """Sleep until one of `count` `struct pollfd` is ready, or a signal arrives."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        entries = builder.inttoptr(args[0], cgutils.voidptr_t)
        _call(builder, "poll", _I32, entries, args[1], _I32(-1))

    return types.void(types.int64, types.int64), build
