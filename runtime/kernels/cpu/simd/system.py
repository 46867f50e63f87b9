"""What threads need: sequentially consistent int64 atomics, and a few calls into libc."""

from llvmlite import ir

from runtime.kernels.cpu.simd import emit
from runtime.kernels.cpu.simd.primitive import I32, I64, IrPointer, primitive


@primitive
def atomic_load(b: ir.IRBuilder, p: IrPointer) -> ir.Value:
    return b.load_atomic(p.address, "seq_cst", 8)


@primitive
def atomic_add(b: ir.IRBuilder, p: IrPointer, amount: ir.Value) -> ir.Value:
    """Add to an int64, and return its value from before."""
    return b.atomic_rmw("add", p.address, amount, "seq_cst")


@primitive
def atomic_swap(b: ir.IRBuilder, p: IrPointer, value: ir.Value) -> ir.Value:
    return b.atomic_rmw("xchg", p.address, value, "seq_cst")


@primitive
def yield_core(b: ir.IRBuilder) -> None:
    emit.call(b, "sched_yield", I32)


@primitive
def read_byte(b: ir.IRBuilder, descriptor: ir.Value, p: IrPointer) -> None:
    emit.call(b, "read", I64, b.trunc(descriptor, I32), p.address, I64(1))


@primitive
def write_byte(b: ir.IRBuilder, descriptor: ir.Value, p: IrPointer) -> None:
    emit.call(b, "write", I64, b.trunc(descriptor, I32), p.address, I64(1))


@primitive
def call_kernel(b: ir.IRBuilder, address: ir.Value, first: ir.Value, second: ir.Value) -> ir.Value:
    """Call the C function `int64 (int64, int64)` at `address`."""
    prototype = ir.FunctionType(I64, [I64, I64])
    return b.call(b.inttoptr(address, prototype.as_pointer()), [first, second])
