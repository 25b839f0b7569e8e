package moekern

/*
#cgo LDFLAGS: -ldl
#include "abi.h"
#include <dlfcn.h>
#include <stdlib.h>

void *moekern_go_functions[sizeof moekern_go_functions / sizeof(void *)];
*/
import "C"

import (
	"fmt"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"unsafe"
)

// One library for the process, so that no handle can reach a copy that did not make it.
var (
	loading sync.Mutex
	loaded  atomic.Bool
)

// Load uses the library at path, in place of the libmoekern.so.0 that the system's loader would
// find. After [StatusUnavailable] another path may be tried. Once a library is in use it is refused.
func Load(path string) error {
	loading.Lock()
	defer loading.Unlock()
	var c call
	if strings.ContainsRune(path, 0) {
		c.refuse(StatusInvalidArgument, "path is %q, but must hold no NUL", path)
	}
	if loaded.Load() {
		c.refuse(StatusInvalidArgument, "path is %q, but a moekern library is in use already and cannot be replaced", path)
	}
	if c.refusal != nil {
		return c.refusal
	}
	return open(path)
}

func needLibrary() error {
	if loaded.Load() {
		return nil
	}
	loading.Lock()
	defer loading.Unlock()
	if loaded.Load() {
		return nil
	}
	return open(fmt.Sprintf("libmoekern.so.%d", Version/1000000))
}

// open fills the table of functions. The library is never closed.
func open(path string) error {
	runtime.LockOSThread() // dlerror is the thread's own
	defer runtime.UnlockOSThread()
	library, err := fromLoader(path, func(name *C.char) unsafe.Pointer { return C.dlopen(name, C.RTLD_NOW) })
	if err != nil {
		return err
	}
	symbol := func(name *C.char) unsafe.Pointer { return C.dlsym(library, name) }
	for i, name := range strings.Fields(C.GO_NAMES) {
		if C.moekern_go_functions[i], err = fromLoader(name, symbol); err != nil {
			return err
		}
	}
	loaded.Store(true)
	return nil
}

func fromLoader(name string, find func(*C.char) unsafe.Pointer) (unsafe.Pointer, error) {
	text := C.CString(name)
	defer C.free(unsafe.Pointer(text))
	if found := find(text); found != nil {
		return found, nil
	}
	return nil, &Error{Status: StatusUnavailable, Message: "cannot load the moekern library: " + C.GoString(C.dlerror())}
}
