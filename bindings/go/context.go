package moekern

// #include "abi.h"
import "C"

import (
	"cmp"
	"errors"
	"runtime"
	"sync/atomic"
	"syscall"
)

// Context is the CPU, or one CUDA context.
type Context handle

// ContextOptions choose a device and its kernels.
type ContextOptions struct {
	Backend Backend
	Kernels Kernels
	Threads int
	Device  int
	PDL     PDL
	MaxSMs  int
	Pinning Pinning
}

func (a *ContextOptions) c(c *call) *C.moekern_context_options {
	return pinned(c, C.moekern_context_options{
		struct_size: C.sizeof_moekern_context_options,
		backend:     C.int(a.Backend),
		kernels:     C.int(a.Kernels),
		threads:     c.int("threads", a.Threads),
		device:      c.int("device", a.Device),
		pdl:         C.int(a.PDL),
		max_sms:     c.int("max_sms", a.MaxSMs),
		pinning:     C.int(a.Pinning),
	})
}

// NewContext opens the GPU if there is one, else the CPU, unless the options say which.
//
// It binds the CUDA context that is current on the calling thread, else the device's primary one.
// To bind your own, hold runtime.LockOSThread from making that current until this returns.
func NewContext(options ContextOptions) (*Context, error) {
	var c call
	var context C.moekern_context
	chosen, ctx := options.c(&c), new(Context)
	err := c.create((*handle)(ctx), func(e *C.moekern_error) C.size_t {
		C.moekern_context_create(chosen, &context, e)
		return context.opaque
	}, func(e *C.moekern_error) { C.moekern_context_destroy(context, e) })
	if err != nil {
		return nil, err
	}
	info, err := ctx.Describe()
	if err != nil {
		return nil, errors.Join(err, ctx.Close())
	}
	ctx.space = hostSpace
	if info.Backend == BackendCUDA {
		ctx.space = deviceSpace
	}
	return ctx, nil
}

// Close ends the use of ctx. What was made from it goes on working.
func (ctx *Context) Close() error { return (*handle)(ctx).close() }

func (c *call) context(ctx *Context) C.moekern_context {
	return C.moekern_context{opaque: c.on("context", (*handle)(ctx))}
}

// ContextInfo says what a context runs on.
type ContextInfo struct {
	Backend   Backend
	Device    int
	SMVersion int
	Workers   int // threads or SMs
	Name      string
	Kernels   string
}

// Describe says what ctx runs on.
func (ctx *Context) Describe() (ContextInfo, error) {
	var c call
	context, info := c.context(ctx), C.moekern_context_info{struct_size: C.sizeof_moekern_context_info}
	err := c.run(func(e *C.moekern_error) { C.moekern_context_describe(context, &info, e) })
	return ContextInfo{
		Backend:   Backend(info.backend),
		Device:    int(info.device),
		SMVersion: int(info.sm_version),
		Workers:   int(info.workers),
		Name:      C.GoString(&info.name[0]),
		Kernels:   C.GoString(&info.kernels[0]),
	}, err
}

// Copy copies all of source to the start of destination, after the work in the stream, and waits.
func (ctx *Context) Copy(destination, source Memory, s Stream) error {
	var c call
	context, stream := c.context(ctx), c.stream(s)
	if source.bytes > destination.bytes {
		c.refuse(StatusInvalidArgument, "source has %d bytes, but must fit in destination's %d", source.bytes, destination.bytes)
	}
	if c.space == hostSpace && (source.space == deviceSpace || destination.space == deviceSpace) {
		c.refuse(StatusInvalidArgument, "context is the CPU's, but must be CUDA's to copy device memory")
	}
	to, from := c.hold("destination", destination), c.hold("source", source)
	return c.run(func(e *C.moekern_error) {
		C.moekern_context_copy(context, (*C.char)(to), (*C.char)(from), C.size_t(source.bytes), stream, e)
	})
}

// Synchronize waits for the work in the stream.
func (ctx *Context) Synchronize(s Stream) error {
	var c call
	context, stream := c.context(ctx), c.stream(s)
	return c.run(func(e *C.moekern_error) { C.moekern_context_synchronize(context, stream, e) })
}

// Stream orders work. The zero value is CUDA's default stream, and suits the CPU.
type Stream struct {
	raw    uintptr
	thread *atomic.Int64 // if not nil, the only thread that may use it; 0 once none may
}

const perThreadStream = 0x2

// UnsafeStream is a cudaStream_t or CUstream, which the caller vouches for. Calls refuse the
// per-thread one, 0x2, in this form: [Context.WithThreadStream] gives it.
func UnsafeStream(raw uintptr) Stream { return Stream{raw: raw} }

// Raw is the cudaStream_t, for another library.
func (s Stream) Raw() uintptr { return s.raw }

// WithThreadStream locks the goroutine to its thread, calls work with that thread's own CUDA
// stream, and waits for what it enqueued. On the CPU the stream is a stand-in under the same rule:
// calls refuse it on another goroutine, and after work returns.
func (ctx *Context) WithThreadStream(work func(Stream) error) (err error) {
	var c call
	context := c.context(ctx)
	if c.refusal != nil {
		return c.refusal
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	s := Stream{}.onThisThread()
	defer s.thread.Store(0)
	if c.space == deviceSpace {
		s.raw = perThreadStream
	}
	defer func() {
		waited := c.run(func(e *C.moekern_error) { C.moekern_context_synchronize(context, C.uintptr_t(s.raw), e) })
		if waited != nil {
			err = errors.Join(err, waited)
		}
	}()
	return work(s)
}

// onThisThread needs the goroutine to be locked to its thread.
func (s Stream) onThisThread() Stream {
	s.thread = new(atomic.Int64)
	s.thread.Store(int64(syscall.Gettid()))
	return s
}

func (c *call) stream(s Stream) C.uintptr_t {
	if s.thread == nil && s.raw == perThreadStream {
		c.refuse(StatusInvalidArgument, "stream is 0x2, which changes with a goroutine's thread, so it must come from WithThreadStream")
	}
	// No other goroutine runs on a locked thread.
	if s.thread != nil && int64(syscall.Gettid()) != s.thread.Load() {
		c.refuse(StatusInvalidArgument, "stream is a thread's own, so it must stay on the goroutine and in the function that it was given to")
	}
	return C.uintptr_t(s.raw)
}

// Workspace serves the calls of one stream.
type Workspace handle

func (c *call) workspaceOptions(scratch Memory) *C.moekern_workspace_options {
	return pinned(c, C.moekern_workspace_options{
		struct_size:   C.sizeof_moekern_workspace_options,
		scratch:       c.memory("scratch", scratch),
		scratch_bytes: C.size_t(scratch.bytes),
	})
}

// scratch holds memory in a call of its own, which may end before or after c.
func (c *call) scratch(m Memory) (*call, *C.moekern_workspace_options) {
	held := &call{space: c.space}
	options := held.workspaceOptions(m)
	c.refusal = cmp.Or(c.refusal, held.refusal)
	return held, options
}

// NewWorkspace holds scratch until the workspace is rebound or closed. Its size is the largest
// answer of the ScratchSize calls for the work to be done, and it is aligned to 16 bytes.
func (ctx *Context) NewWorkspace(scratch Memory) (*Workspace, error) {
	// The library lends a destroyed workspace's counters again at once, so enqueued work must end
	// first, on whichever thread's stream. Destroying a buffer waits for that.
	fence, err := ctx.NewBuffer(0)
	if err != nil {
		return nil, err
	}
	var c call
	var workspace C.moekern_workspace
	context := c.context(ctx)
	held, options := c.scratch(scratch)
	w := &Workspace{scratch: held}
	c.atEnd(func() error { return w.scratch.end(nil) })
	err = c.create((*handle)(w), func(e *C.moekern_error) C.size_t {
		C.moekern_workspace_create(context, options, &workspace, e)
		return workspace.opaque
	}, func(e *C.moekern_error) { C.moekern_workspace_destroy(workspace, e) })
	if err != nil {
		fence.Close()
		return nil, err
	}
	destroy := w.destroy
	w.destroy = func() error { return errors.Join(fence.Close(), destroy()) }
	return w, nil
}

// Rebind waits for the call that is using the workspace, gives later ones other scratch, and lets
// go of the old. Work that is already enqueued goes on using that. A refusal changes nothing.
func (w *Workspace) Rebind(scratch Memory) error {
	var c call
	workspace := c.workspace(w)
	unused, options := c.scratch(scratch)
	err := c.try(func(e *C.moekern_error) { C.moekern_workspace_rebind(workspace, options, e) })
	if err == nil {
		w.scratch, unused = unused, w.scratch
	}
	return unused.end(c.end(err))
}

// Close lets go of the scratch once no call uses it, and waits for the device before it does.
func (w *Workspace) Close() error { return (*handle)(w).close() }

func (c *call) workspace(w *Workspace) C.moekern_workspace {
	if w != nil {
		w.turn.Lock()
		c.locked = (*handle)(w)
	}
	return C.moekern_workspace{opaque: c.on("workspace", (*handle)(w))}
}
