package moekern

// #include "abi.h"
import "C"

import (
	"math"
	"math/bits"
	"slices"
	"unsafe"
)

type space int

const (
	anySpace space = iota
	hostSpace
	deviceSpace
)

func (s space) String() string { return [...]string{"any", "host", "device"}[s] }

// Memory is a run of bytes on the host or a GPU. The zero value is C's NULL.
type Memory struct {
	start unsafe.Pointer
	bytes int
	space space
	owner *handle // nil unless it is the library's memory
}

// Element is a type that tensors are kept in: uint16 for bf16 and f16, uint8 for narrower floats.
type Element interface {
	~int8 | ~uint8 | ~uint16 | ~int32 | ~uint32 | ~int64 | ~float32
}

// Host is a slice's own memory, pinned for as long as the library uses it. A CUDA context takes
// it only in [Context.Copy].
func Host[T Element](values []T) Memory {
	start := unsafe.SliceData(values)
	return Memory{start: unsafe.Pointer(start), bytes: len(values) * int(unsafe.Sizeof(*start)), space: hostSpace}
}

// UnsafeMemory is memory from another allocator, such as cudaMalloc or mmap. The caller vouches
// for its size, that the context can address it, and that it outlives its uses.
func UnsafeMemory(start unsafe.Pointer, bytes int) Memory {
	return Memory{start: start, bytes: max(bytes, 0)}
}

// Len is the size in bytes.
func (m Memory) Len() int { return m.bytes }

// UnsafePointer is the address, for another library. It does not keep a [Buffer] alive.
func (m Memory) UnsafePointer() unsafe.Pointer { return m.start }

// Slice is the bytes from low up to high. Like a slice expression, it panics if they are not in m.
func (m Memory) Slice(low, high int) Memory {
	if low < 0 || high < low || high > m.bytes {
		panic("moekern: Memory.Slice: bounds out of range")
	}
	if low < high { // Go allows no pointer to the end of an object
		m.start = unsafe.Add(m.start, low)
	}
	m.bytes = high - low
	return m
}

// Tensor is a dense, row-major view of m.
func (m Memory) Tensor(dtype DType, shape ...int) Tensor {
	return Tensor{Data: m, DType: dtype, Shape: shape}
}

// Tensor is a view of memory. The zero value is an absent tensor.
type Tensor struct {
	Data    Memory
	DType   DType
	Shape   []int
	Strides []int // in elements; nil means dense and row-major
}

// Size is the bytes in one element.
func (d DType) Size() int {
	switch d {
	case DTypeI64:
		return 8
	case DTypeF32, DTypeI32, DTypeU32:
		return 4
	case DTypeBF16, DTypeF16:
		return 2
	case DTypeF8E4M3, DTypeF8E8M0, DTypeI8, DTypeU8:
		return 1
	}
	return 0
}

// multiplyAdd is a*b + c, saturated.
func multiplyAdd(a, b, c uint64) uint64 {
	high, low := bits.Mul64(a, b)
	sum, carry := bits.Add64(low, c, 0)
	if high != 0 || carry != 0 {
		return math.MaxUint64
	}
	return sum
}

// span is the bytes from the tensor's first element to the end of its last.
func (t Tensor) span() uint64 {
	if slices.Contains(t.Shape, 0) {
		return 0
	}
	dense := !slices.ContainsFunc(t.Strides, func(stride int) bool { return stride != 0 })
	elements := uint64(1)
	for i, side := range t.Shape {
		if dense {
			elements = multiplyAdd(elements, uint64(side), 0)
		} else {
			elements = multiplyAdd(uint64(side-1), uint64(t.Strides[i]), elements)
		}
	}
	return multiplyAdd(elements, uint64(t.DType.Size()), 0)
}

// hold keeps memory of any space where it is.
func (c *call) hold(name string, m Memory) unsafe.Pointer {
	if m.owner != nil {
		c.use(name, m.owner)
	} else if m.start != nil {
		c.pinner.Pin(m.start)
	}
	return m.start
}

func (c *call) memory(name string, m Memory) unsafe.Pointer {
	if m.bytes > 0 && m.space != anySpace && c.space != anySpace && m.space != c.space {
		c.refuse(StatusInvalidArgument, "%s is in %v memory, but must be in %v memory", name, m.space, c.space)
	}
	return c.hold(name, m)
}

func (c *call) tensor(name string, t Tensor) C.moekern_tensor {
	rank := len(t.Shape)
	if rank > MaxRank || (len(t.Strides) != 0 && len(t.Strides) != rank) {
		c.refuse(StatusInvalidArgument, "%s has %d sides and %d strides, but must have at most %d sides, and a stride for each or none",
			name, rank, len(t.Strides), MaxRank)
		return C.moekern_tensor{}
	}
	view := C.moekern_tensor{data: c.memory(name, t.Data), dtype: C.int(t.DType), rank: C.int(rank)}
	for i, side := range t.Shape {
		view.shape[i] = C.size_t(side)
	}
	for i, stride := range t.Strides {
		view.strides[i] = C.size_t(stride)
	}
	negative := func(value int) bool { return value < 0 }
	if slices.ContainsFunc(t.Shape, negative) || slices.ContainsFunc(t.Strides, negative) {
		c.refuse(StatusInvalidArgument, "%s has shape %v and strides %v, but none may be negative", name, t.Shape, t.Strides)
	} else if span := t.span(); view.data != nil && span > uint64(t.Data.bytes) { // the library judges NULL
		c.refuse(StatusInvalidArgument, "%s spans %d bytes, but must fit in the %d of its memory", name, span, t.Data.bytes)
	}
	return view
}

// Buffer is memory that a context allocated.
type Buffer struct{ memory Memory }

// NewBuffer allocates uninitialised memory, aligned to 256 bytes.
func (ctx *Context) NewBuffer(bytes int) (*Buffer, error) {
	var c call
	var buffer C.moekern_buffer
	var start unsafe.Pointer
	context, size, h := c.context(ctx), c.size("bytes", bytes), new(handle)
	err := c.create(h, func(e *C.moekern_error) C.size_t {
		C.moekern_buffer_create(context, size, &buffer, &start, e)
		return buffer.opaque
	}, func(e *C.moekern_error) { C.moekern_buffer_destroy(buffer, e) })
	if err != nil {
		return nil, err
	}
	return &Buffer{Memory{start: start, bytes: bytes, space: h.space, owner: h}}, nil
}

// Memory is all of the buffer. Calls refuse it once the buffer is closed.
func (b *Buffer) Memory() Memory {
	if b == nil {
		return Memory{}
	}
	return b.memory
}

// Close frees the memory once no layer, workspace or call uses it, and waits for the device first.
func (b *Buffer) Close() error { return b.Memory().owner.close() }
