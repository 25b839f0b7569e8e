package moekern

// #include "abi.h"
// extern int moekernGoAllToAll(void *user, moekern_transfer *transfer);
import "C"

import (
	"errors"
	"fmt"
	"runtime/cgo"
	"time"
	"unsafe"
)

// Transfer is one all-to-all. Calls refuse its memory once the [AllToAll] has returned.
type Transfer struct {
	Send, Receive []Memory // in the context's memory; one for each rank, this one included
	Timeout       time.Duration
	Stream        Stream // on CUDA the transfer must take its place in this stream's order
}

// AllToAll runs on the goroutine that makes the step, and returns once the transfer is done, or
// on CUDA enqueued. It must give up by itself after the timeout. An error or a panic fails the
// exchange, and becomes the [Error]'s Cause. So does runtime.Goexit, which also closes the step's
// workspace, and leaks the library's side of the step's handles.
type AllToAll func(Transfer) error

var errGoexit = errors.New("AllToAll called runtime.Goexit")

type transport struct {
	allToAll AllToAll
	exchange *handle
}

// callback gives the function and the first argument through which C reaches t.
func (c *call) callback(t transport) (C.moekern_all_to_all, unsafe.Pointer) {
	user := cgo.NewHandle(t)
	c.atEnd(func() error {
		user.Delete()
		return nil
	})
	return C.moekern_all_to_all(C.moekernGoAllToAll), unsafe.Pointer(pinned(c, user))
}

//export moekernGoAllToAll
func moekernGoAllToAll(user unsafe.Pointer, transfer *C.moekern_transfer) C.int {
	t := (*cgo.Handle)(user).Value().(transport)
	if err := t.carry(transfer); err != nil {
		t.exchange.cause.Store(&err)
		return 1
	}
	return 0
}

func (t transport) carry(transfer *C.moekern_transfer) (err error) {
	loan := &handle{open: true}
	defer loan.close()
	defer func() { // a panic must not unwind through the library
		if value := recover(); value != nil {
			err = fmt.Errorf("AllToAll panicked: %v", value)
		}
	}()
	parts := func(start unsafe.Pointer, offsets, bytes *C.size_t) []Memory {
		list, sizes := make([]Memory, transfer.ranks), unsafe.Slice(bytes, transfer.ranks)
		for rank, offset := range unsafe.Slice(offsets, transfer.ranks) {
			list[rank] = Memory{start: unsafe.Add(start, offset), bytes: int(sizes[rank]), space: t.exchange.space, owner: loan}
		}
		return list
	}
	// Read as an integer, for the reason in abi.h.
	stream := Stream{raw: *(*uintptr)(unsafe.Pointer(&transfer.stream))}
	if stream.raw == perThreadStream { // a callback stays on its thread
		stream = stream.onThisThread()
		defer stream.thread.Store(0)
	}
	return t.allToAll(Transfer{
		Send:    parts(transfer.send, transfer.send_offsets, transfer.send_bytes),
		Receive: parts(transfer.receive, transfer.receive_offsets, transfer.receive_bytes),
		Timeout: time.Duration(transfer.timeout_ms) * time.Millisecond,
		Stream:  stream,
	})
}
