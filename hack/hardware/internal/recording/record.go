package recording

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"regexp"
	"strconv"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

// recorder asks about one thing.
type recorder struct {
	lib nvml.Interface
	out *json.Encoder
	// names stand for the GPUs' PCI addresses.
	names map[address]string

	on, argument string
	varies       bool
}

type address struct{ domain, bus, device uint32 }

func (r recorder) about(format string, number int) recorder {
	r.on, r.argument = r.on+fmt.Sprintf(format, number), ""
	return r
}

func (r recorder) with(argument int) recorder { r.argument = strconv.Itoa(argument); return r }

func (r recorder) varying() recorder { r.varies = true; return r }

// ask records a call, and what show keeps of its result. A missing symbol would kill the process.
func ask[T any](r recorder, symbol string, f func() (T, nvml.Return), show func(T) string) (value T, ok bool) {
	status := nvml.ERROR_FUNCTION_NOT_FOUND
	if r.lib.Extensions().LookupSymbol(symbol) == nil {
		value, status = f()
	}
	answer := Answer{On: r.on, Call: symbol, With: r.argument, Status: int(status), Varies: r.varies}
	if ok = status == nvml.SUCCESS; ok && show != nil {
		answer.Value = show(value)
	}
	_ = r.out.Encode(answer) // Whoever has closed the pipe wants no more.
	return value, ok
}

// given binds a call's argument.
func given[A, T any](f func(A) (T, nvml.Return), argument A) func() (T, nvml.Return) {
	return func() (T, nvml.Return) { return f(argument) }
}

func (r recorder) do(symbol string, f func() nvml.Return) {
	ask(r, symbol, func() (struct{}, nvml.Return) { return struct{}{}, f() }, nil)
}

func whole[T any](value T) string { return fmt.Sprintf("%+v", value) }

func text(value string) string { return value }

func count[T any](list []T) string { return strconv.Itoa(len(list)) }

var hexDigit = regexp.MustCompile(`[0-9a-fA-F]`)

// shape keeps the form of a UUID.
func shape(uuid string) string { return hexDigit.ReplaceAllString(uuid, "x") }

// Record loads the library at path, and writes each answer as a line of JSON as soon
// as it has it, so that a call which hangs or crashes costs only those after it.
func Record(path string, out io.Writer) error {
	r := recorder{lib: nvml.New(nvml.WithLibraryPath(path)), out: json.NewEncoder(out), names: map[address]string{}}
	if status := r.lib.Init(); status != nvml.SUCCESS {
		return fmt.Errorf("initialise %s: %w", path, status)
	}
	ask(r, "nvmlSystemGetDriverVersion", r.lib.SystemGetDriverVersion, text)
	ask(r, "nvmlSystemGetCudaDriverVersion", r.lib.SystemGetCudaDriverVersion, whole)
	gpus, _ := ask(r, "nvmlDeviceGetCount_v2", r.lib.DeviceGetCount, whole)
	cards := make([]nvml.Device, gpus)
	for index := range cards {
		gpu := r.about("gpu%d", index)
		card, ok := ask(gpu, "nvmlDeviceGetHandleByIndex_v2", given(r.lib.DeviceGetHandleByIndex, index), nil)
		if !ok {
			continue
		}
		cards[index] = card
		if pci, ok := ask(gpu, "nvmlDeviceGetPciInfo_v3", card.GetPciInfo, func(pci nvml.PciInfo) string { return fmt.Sprintf("%#x", pci.PciDeviceId) }); ok {
			r.names[address{pci.Domain, pci.Bus, pci.Device}] = gpu.on
		}
	}
	for index, card := range cards {
		for _, part := range []func(recorder, nvml.Device){recorder.identity, recorder.state, recorder.usage, recorder.power, recorder.counters, recorder.events, recorder.links, recorder.mig} {
			if card != nil {
				part(r.about("gpu%d", index), card)
			}
		}
	}
	return nil
}

func (r recorder) identity(card nvml.Device) {
	if uuid, ok := ask(r, "nvmlDeviceGetUUID", card.GetUUID, shape); ok {
		// The health watch tells an event's GPU by its handle.
		ask(r, "nvmlDeviceGetHandleByUUID", given(r.lib.DeviceGetHandleByUUID, uuid), func(found nvml.Device) string { return fmt.Sprint("same handle:", found == card) })
	}
	ask(r.varying(), "nvmlDeviceGetMinorNumber", card.GetMinorNumber, whole)
	ask(r, "nvmlDeviceGetName", card.GetName, text)
	ask(r, "nvmlDeviceGetBrand", card.GetBrand, whole)
	ask(r, "nvmlDeviceGetArchitecture", card.GetArchitecture, whole)
	ask(r, "nvmlDeviceGetAddressingMode", card.GetAddressingMode, func(mode nvml.DeviceAddressingMode) string { return whole(mode.Value) })
	ask(r, "nvmlDeviceGetMemoryInfo", card.GetMemoryInfo, func(memory nvml.Memory) string { return whole(memory.Total) })
	ask(r, "nvmlDeviceGetCudaComputeCapability", func() (string, nvml.Return) {
		major, minor, status := card.GetCudaComputeCapability()
		return fmt.Sprintf("%d.%d", major, minor), status
	}, text)
}

func (r recorder) state(card nvml.Device) {
	ask(r, "nvmlDeviceGetComputeMode", card.GetComputeMode, whole)
	ask(r.varying(), "nvmlDeviceGetComputeRunningProcesses_v2", card.GetComputeRunningProcesses, count)
	ask(r.varying(), "nvmlDeviceGetTotalEccErrors", func() (uint64, nvml.Return) {
		return card.GetTotalEccErrors(nvml.MEMORY_ERROR_TYPE_UNCORRECTED, nvml.VOLATILE_ECC)
	}, whole)
	ask(r, "nvmlDeviceGetRemappedRows", func() (string, nvml.Return) {
		_, _, pending, failed, status := card.GetRemappedRows()
		return fmt.Sprintf("pending:%t failed:%t", pending, failed), status
	}, text)
	fields := []nvml.FieldValue{{FieldId: nvml.FI_DEV_GET_GPU_RECOVERY_ACTION}}
	ask(r.with(int(fields[0].FieldId)), "nvmlDeviceGetFieldValues", func() (string, nvml.Return) {
		status := card.GetFieldValues(fields)
		if field := fields[0]; field.NvmlReturn == 0 {
			return fmt.Sprintf("type:%d value:%d", field.ValueType, binary.NativeEndian.Uint32(field.Value[:])), status
		}
		return fmt.Sprint("status:", fields[0].NvmlReturn), status
	}, text)
	ask(r, "nvmlDeviceGetGpuFabricInfo", card.GetGpuFabricInfo, func(info nvml.GpuFabricInfo) string {
		return fmt.Sprintf("state:%d status:%d", info.State, info.Status)
	})
}

func (r recorder) events(card nvml.Device) {
	supported, _ := ask(r, "nvmlDeviceGetSupportedEventTypes", card.GetSupportedEventTypes, func(types uint64) string { return fmt.Sprintf("%#x", types) })
	set, ok := ask(r, "nvmlEventSetCreate", r.lib.EventSetCreate, nil)
	if !ok {
		return
	}
	r.do("nvmlDeviceRegisterEvents", func() nvml.Return {
		return card.RegisterEvents(supported&(nvml.EventTypeXidCriticalError|nvml.EventTypeDoubleBitEccError), set)
	})
	ask(r, "nvmlEventSetWait_v2", given(set.Wait, 1), func(data nvml.EventData) string {
		return fmt.Sprintf("type:%#x data:%d", data.EventType, data.EventData)
	})
	r.do("nvmlEventSetFree", set.Free)
}

func (r recorder) links(card nvml.Device) {
	for link := range nvml.NVLINK_MAX_LINKS {
		r := r.with(link)
		if state, _ := ask(r, "nvmlDeviceGetNvLinkState", given(card.GetNvLinkState, link), whole); state != nvml.FEATURE_ENABLED {
			continue
		}
		ask(r, "nvmlDeviceGetNvLinkRemoteDeviceType", given(card.GetNvLinkRemoteDeviceType, link), whole)
		ask(r, "nvmlDeviceGetNvLinkRemotePciInfo_v2", given(card.GetNvLinkRemotePciInfo, link), func(pci nvml.PciInfo) string {
			if name, ok := r.names[address{pci.Domain, pci.Bus, pci.Device}]; ok {
				return name
			}
			return "no listed GPU"
		})
	}
}
