package moekern

// #include "abi.h"
import "C"

import (
	"errors"
	"fmt"
	"math"
	"runtime"
	"runtime/cgo"
	"sync"
	"sync/atomic"
)

// A handle is destroyed once it is closed and neither a call nor another handle uses it.
type handle struct {
	id      C.size_t
	space   space
	destroy func() error
	cause   atomic.Pointer[error] // an exchange's: why its AllToAll failed
	turn    sync.Mutex            // a workspace's: held by the call that uses it
	scratch *call                 // a workspace's: holds its memory

	mutex sync.Mutex
	open  bool
	users int
}

func (h *handle) acquire() bool {
	if h == nil {
		return false
	}
	h.mutex.Lock()
	defer h.mutex.Unlock()
	if h.open {
		h.users++
	}
	return h.open
}

func (h *handle) release() error {
	h.mutex.Lock()
	h.users--
	last := !h.open && h.users == 0
	h.mutex.Unlock()
	if last && h.destroy != nil {
		return h.destroy()
	}
	return nil
}

func (h *handle) close() error {
	if !h.acquire() {
		return nil
	}
	h.mutex.Lock()
	h.open = false
	h.mutex.Unlock()
	return h.release()
}

// A call turns Go's arguments into C's, and holds what those point to until it ends.
type call struct {
	space    space // where its tensors must be
	pinner   runtime.Pinner
	handles  []*handle
	exchange *handle
	locked   *handle // the workspace whose turn it has
	refusal  error   // the first
}

func (c *call) refuse(status Status, format string, values ...any) {
	if c.refusal == nil {
		c.refusal = &Error{Status: status, Message: fmt.Sprintf(format, values...)}
	}
}

func (c *call) use(name string, h *handle) C.size_t {
	if !h.acquire() {
		c.refuse(StatusInvalidHandle, "%s is nil or closed, but must be open", name)
		return 0
	}
	c.handles = append(c.handles, h)
	return h.id
}

// on holds a handle that the call runs on, and so says where its tensors must be.
func (c *call) on(name string, h *handle) C.size_t {
	id := c.use(name, h)
	if id != 0 && c.space == anySpace {
		c.space = h.space
	}
	return id
}

// atEnd adds to what the call lets go of.
func (c *call) atEnd(release func() error) {
	c.handles = append(c.handles, &handle{users: 1, destroy: release})
}

func (c *call) size(name string, value int) C.size_t {
	if value < 0 {
		c.refuse(StatusInvalidArgument, "%s is %d, but must not be negative", name, value)
	}
	return C.size_t(value)
}

func (c *call) int(name string, value int) C.int {
	if value < math.MinInt32 || value > math.MaxInt32 {
		c.refuse(StatusInvalidArgument, "%s is %d, but must fit in 32 bits", name, value)
	}
	return C.int(value)
}

// pinned gives a copy that C may reach through another struct.
func pinned[T any](c *call, value T) *T {
	c.pinner.Pin(&value)
	return &value
}

// array is pinned for a list. An empty one is NULL.
func array[From, To any](c *call, list []From, convert func(From) To) *To {
	if len(list) == 0 {
		return nil
	}
	converted := make([]To, len(list))
	for i, item := range list {
		converted[i] = convert(item)
	}
	c.pinner.Pin(&converted[0])
	return &converted[0]
}

// try calls into the library, unless there is none or an argument was refused.
func (c *call) try(function func(*C.moekern_error)) error {
	if err := needLibrary(); err != nil {
		return err
	}
	if c.refusal != nil {
		return c.refusal
	}
	var report C.moekern_error
	function(&report)
	if report.status == C.MOEKERN_STATUS_OK {
		return nil
	}
	failure := &Error{Status: Status(report.status), Message: C.GoString(&report.message[0])}
	if c.exchange != nil && failure.Status == StatusPeerFailed {
		if cause := c.exchange.cause.Load(); cause != nil {
			failure.Cause = *cause
		}
	}
	return failure
}

// end lets go of everything. It adds to err the failures of handles that it was the last to use.
func (c *call) end(err error) error {
	c.pinner.Unpin()
	if c.locked != nil {
		c.locked.turn.Unlock()
	}
	for _, h := range c.handles {
		if failure := h.release(); failure != nil {
			err = errors.Join(err, failure)
		}
	}
	return err
}

func (c *call) run(function func(*C.moekern_error)) (err error) {
	returned := false
	defer func() {
		if !returned && c.exchange != nil {
			c.abandon()
		}
		err = c.end(err)
	}()
	err, returned = c.try(function), true
	return err
}

// abandon follows a runtime.Goexit in an AllToAll, which skips the rest of the library's call. That
// keeps its exchange and workspace locked for good, and never restores the state of its thread.
func (c *call) abandon() {
	c.exchange.cause.Store(&errGoexit)
	_ = c.locked.close()   // it cannot fail: this call is still a user
	runtime.LockOSThread() // so that the thread ends with the goroutine
}

// create opens h, and lets the call last until h is destroyed: the library keeps its pointers.
func (c *call) create(h *handle, create func(*C.moekern_error) C.size_t, destroy func(*C.moekern_error)) error {
	if err := c.try(func(e *C.moekern_error) { h.id = create(e) }); err != nil {
		return c.end(err)
	}
	// The runtime panics if it collects a Pinner in use, as it would after a forgotten Close.
	root := cgo.NewHandle(c)
	h.space, h.open = c.space, true
	h.destroy = func() error {
		defer root.Delete()
		return c.run(destroy)
	}
	return nil
}

// opened gives no handle along with an error.
func opened[T any](h *T, err error) (*T, error) {
	if err != nil {
		return nil, err
	}
	return h, nil
}
