package probe

import (
	"errors"
	"fmt"
	"sync"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

// library turns NVML's return codes and missing symbols into Go errors.
type library struct{ nvml.Interface }

// call runs f unless its symbol is missing, which would kill the process.
func call[T any](lib library, symbol string, f func() (T, nvml.Return)) (T, error) {
	var zero T
	if lib.Extensions().LookupSymbol(symbol) != nil {
		return zero, fmt.Errorf("%s: %w", symbol, nvml.ERROR_FUNCTION_NOT_FOUND)
	}
	value, status := f()
	if status != nvml.SUCCESS {
		return zero, fmt.Errorf("%s: %w", symbol, status)
	}
	return value, nil
}

// callWith is call for a function with an argument.
func callWith[A, T any](lib library, symbol string, f func(A) (T, nvml.Return), argument A) (T, error) {
	return call(lib, symbol, func() (T, nvml.Return) { return f(argument) })
}

// do is call for a function with no result.
func (lib library) do(symbol string, f func() nvml.Return) error {
	_, err := call(lib, symbol, func() (struct{}, nvml.Return) { return struct{}{}, f() })
	return err
}

func (lib library) byUUID(uuid string) (nvml.Device, error) {
	return callWith(lib, "nvmlDeviceGetHandleByUUID", lib.DeviceGetHandleByUUID, uuid)
}

// lacking reports whether the card or the library does not have what was asked for.
func lacking(err error) bool {
	return errors.Is(err, nvml.ERROR_NOT_SUPPORTED) || errors.Is(err, nvml.ERROR_FUNCTION_NOT_FOUND)
}

// absent reports whether what was asked about does not exist, or no longer does.
func absent(err error) bool {
	return errors.Is(err, nvml.ERROR_NOT_FOUND) || errors.Is(err, nvml.ERROR_INVALID_ARGUMENT)
}

// gather joins the results of f for 0 to n-1, in that order. The calls run at
// once, so that a slow driver costs the depth of a query and not its breadth.
func gather[T any](n int, f func(i int) ([]T, error)) (all []T, err error) {
	results, errs := make([][]T, n), make([]error, n)
	var calls sync.WaitGroup
	for i := range n {
		calls.Go(func() { results[i], errs[i] = f(i) })
	}
	calls.Wait()
	for i := range n {
		if errs[i] != nil {
			return nil, errs[i]
		}
		all = append(all, results[i]...)
	}
	return all, nil
}
