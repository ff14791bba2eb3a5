// Package client has the kit's own workloads. Each loads libraries by name, as any
// program does, and for good, so its process should do nothing else.
package client

// #cgo LDFLAGS: -ldl
// #include "client.h"
import "C"

import (
	"errors"
	"fmt"
	"runtime"
	"unsafe"
)

// ErrNoLibrary means that the loader does not find a library, or one that it needs.
var ErrNoLibrary = errors.New("cannot load")

func asError(message *C.char) error {
	if message == nil {
		return nil
	}
	return errors.New(C.GoString(message))
}

// open ties the goroutine to its thread, since contexts belong to one.
func open(name string) (unsafe.Pointer, error) {
	runtime.LockOSThread()
	if library := C.dlopen(C.CString(name), C.RTLD_NOW); library != nil {
		return library, nil
	}
	return nil, fmt.Errorf("%w %w", ErrNoLibrary, asError(C.dlerror()))
}

// Load loads a library.
func Load(name string) error {
	_, err := open(name)
	return err
}

// Context is on CUDA's first device.
type Context struct{ library unsafe.Pointer }

// StartCUDA makes a context.
func StartCUDA() (Context, error) {
	library, err := open("libcuda.so.1")
	if err != nil {
		return Context{}, errors.New(err.Error()) // Unlike a missing loader of EGL or Vulkan, this is a failure.
	}
	return Context{library}, asError(C.cuda_start(library))
}

// Allocate takes memory, and keeps it.
func (c Context) Allocate(size int) error { return asError(C.cuda_allocate(c.library, C.size_t(size))) }

// stray stores to an address that nothing is mapped at.
const stray = `.version 6.0
.target sm_50
.address_size 64
.visible .entry kernel(.param .u64 unused)
{
	.reg .b32 %value;
	.reg .b64 %address;
	mov.u32 %value, 1;
	mov.u64 %address, 8;
	st.global.u32 [%address], %value;
	ret;
}
`

// Stray runs a kernel with a bad pointer. That ends the context, and the driver logs an XID for it.
func (c Context) Stray() error { return asError(C.cuda_launch(c.library, C.CString(stray))) }

// spin keeps a multiprocessor busy for 100 ms.
const spin = `.version 6.0
.target sm_50
.address_size 64
.visible .entry kernel(.param .u64 unused)
{
	.reg .pred %more;
	.reg .b64 %now, %end;
	mov.u64 %end, %globaltimer;
	add.u64 %end, %end, 100000000;
again:
	mov.u64 %now, %globaltimer;
	setp.lt.u64 %more, %now, %end;
	@%more bra again;
	ret;
}
`

// Spin runs a kernel that only takes time.
func (c Context) Spin() error { return asError(C.cuda_launch(c.library, C.CString(spin))) }

// DrawWithEGL clears a pixel and reads it back, on each device of NVIDIA's or of any vendor's. It counts them, and names one.
func DrawWithEGL(anyVendor bool) (count int, name string, err error) {
	return onDevices("libEGL.so.1", anyVendor, func(library unsafe.Pointer, anyones C.int, count *C.int, name *C.char) *C.char {
		return C.egl_draw(library, anyones, count, name)
	})
}

// SubmitWithVulkan opens each such device, and waits for an empty submission to its first queue.
func SubmitWithVulkan(anyVendor bool) (count int, name string, err error) {
	return onDevices("libvulkan.so.1", anyVendor, func(library unsafe.Pointer, anyones C.int, count *C.int, name *C.char) *C.char {
		return C.vulkan_submit(library, anyones, count, name)
	})
}

func onDevices(loader string, anyVendor bool, work func(unsafe.Pointer, C.int, *C.int, *C.char) *C.char) (int, string, error) {
	library, err := open(loader)
	if err != nil {
		return 0, "", err
	}
	var (
		anyones, count C.int
		name           [C.NAME_SIZE]C.char
	)
	if anyVendor {
		anyones = 1
	}
	if err = asError(work(library, anyones, &count, &name[0])); err == nil && count == 0 {
		err = errors.New(loader + " has no device of NVIDIA's")
	}
	return int(count), C.GoString(&name[0]), err
}
