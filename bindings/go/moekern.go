// Package moekern runs the mixture-of-experts layer of LLM inference, on a GPU or the CPU.
//
// It covers all of moekern.h, which is the reference for shapes, formats and limits. Names are
// the header's in Go's case, and the zero value of every field is its default.
//
// The first call loads the library. Without one, calls fail with [StatusUnavailable]: see [Load].
//
// Any goroutine may make any call, Close included. Work that can run at the same time needs a
// [Workspace] each. Handles have no finalizers: one that is never closed is never freed.
package moekern

// #include "abi.h"
import "C"

import (
	"fmt"
	"strings"
)

// LibraryVersion is the [Version] that the loaded library was built with, or 0 if there is none.
func LibraryVersion() int {
	if needLibrary() != nil {
		return 0
	}
	return int(C.moekern_version())
}

// LibraryInfo says what the loaded library holds, and what it finds on this machine.
type LibraryInfo struct {
	Backends         []Backend
	CUDAVersion      int
	DriverVersion    int
	GPUs             int
	GPUArchitectures []string
}

// DescribeLibrary needs no context.
func DescribeLibrary() (LibraryInfo, error) {
	var c call
	library := C.moekern_library_info{struct_size: C.sizeof_moekern_library_info}
	err := c.run(func(e *C.moekern_error) { C.moekern_library_describe(&library, e) })
	info := LibraryInfo{
		CUDAVersion:      int(library.cuda_version),
		DriverVersion:    int(library.driver_version),
		GPUs:             int(library.gpus),
		GPUArchitectures: strings.Fields(C.GoString(&library.gpu_architectures[0])),
	}
	for backend := range Backend(31) {
		if library.backends>>backend&1 != 0 {
			info.Backends = append(info.Backends, backend)
		}
	}
	return info, err
}

// Error makes a status a target for errors.Is.
func (s Status) Error() string {
	switch {
	case loaded.Load():
		return C.GoString(C.moekern_status_name(C.int(s)))
	case s == StatusUnavailable:
		return "unavailable"
	}
	return fmt.Sprintf("status %d", int32(s))
}

// Error is the failure of a call.
type Error struct {
	Status  Status
	Message string // names the argument, its value and the rule
	Cause   error  // that of an exchange's AllToAll, or nil
}

func (e *Error) Error() string {
	text := "moekern: " + e.Status.Error() + ": " + e.Message
	if e.Cause != nil {
		text += ": " + e.Cause.Error()
	}
	return text
}

// Is reports whether target is this error's status.
func (e *Error) Is(target error) bool { return target == e.Status }

func (e *Error) Unwrap() error { return e.Cause }
