package probe

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/NVIDIA/go-nvml/pkg/dl"
	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

// Serve loads the NVML library at path, and answers the requests from in.
func Serve(path string, in io.Reader, out io.Writer) error {
	// Init would give only ERROR_LIBRARY_NOT_FOUND, whatever the loader says.
	if err := dl.New(path, dl.RTLD_LAZY|dl.RTLD_GLOBAL).Open(); err != nil {
		return fmt.Errorf("load %s: %w", path, err)
	}
	lib := library{nvml.New(nvml.WithLibraryPath(path))}
	if status := lib.Init(); status != nvml.SUCCESS {
		return fmt.Errorf("initialise %s: %w", path, status)
	}
	// There is no Shutdown: the process exits, which closes its handles.

	s := &server{library: lib, out: json.NewEncoder(out)}
	var working sync.WaitGroup
	defer working.Wait()
	for requests, served := json.NewDecoder(in), false; ; served = true {
		var request Request
		switch err := requests.Decode(&request); {
		case err == nil && request.Op == watch:
			go s.watch(request)
		case err == nil:
			working.Go(func() {
				reply, err := s.serve(request)
				s.reply(request, reply, err)
			})
		case served:
			return nil
		default:
			report, err := lib.discover()
			if err != nil {
				return err
			}
			return s.out.Encode(report)
		}
	}
}

type server struct {
	library
	counters counters

	mu  sync.Mutex
	out *json.Encoder
}

func (s *server) reply(request Request, reply Reply, err error) {
	if reply.ID = request.ID; err != nil {
		code, _ := errors.AsType[nvml.Return](err)
		reply.Failure = &Failure{Message: err.Error(), Code: int(code)}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	_ = s.out.Encode(reply) // If the parent has gone, so has the input.
}

func (s *server) serve(request Request) (reply Reply, err error) {
	if request.Op == list {
		reply.Report, err = s.discover()
		return reply, err
	}
	card, err := s.byUUID(request.GPU)
	if err != nil {
		return Reply{}, err
	}
	switch request.Op {
	case Find, Create:
		reply.Instance, err = s.instanceAt(card, request.Profile, request.Start, request.Op == Create)
	case Rebuild:
		err = s.rebuild(card, request)
	case Describe:
		reply.Report.GPUs = make([]Card, 1)
		reply.Report.GPUs[0], err = s.describe(card)
	case Destroy:
		reply.Instance, err = s.destroy(card, request)
	case GetMIGMode:
		reply.Value, err = s.migMode(card)
	case SetMIGMode:
		err = s.setMIGMode(card, request.Value)
	case GetComputeMode:
		var mode nvml.ComputeMode
		mode, err = call(s.library, "nvmlDeviceGetComputeMode", card.GetComputeMode)
		reply.Value = int(mode)
	case SetComputeMode:
		err = s.do("nvmlDeviceSetComputeMode", func() nvml.Return { return card.SetComputeMode(nvml.ComputeMode(request.Value)) })
	case GetPowerLimit:
		reply.PowerLimit, err = s.powerLimit(card)
	case SetPowerLimit:
		err = s.do("nvmlDeviceSetPowerManagementLimit", func() nvml.Return { return card.SetPowerManagementLimit(uint32(request.Value)) })
	case GetClockRange:
		reply.Range, err = s.clockRange(card)
	case LockClock:
		err = s.do("nvmlDeviceSetGpuLockedClocks", func() nvml.Return { return card.SetGpuLockedClocks(uint32(request.Value), uint32(request.Value)) })
	case UnlockClock:
		err = s.do("nvmlDeviceResetGpuLockedClocks", card.ResetGpuLockedClocks)
	case GetFabric:
		_, reply.Unready, _ = s.fabric(card)
	case Sample:
		reply.Sample = s.sample(card, request)
	case LimitMemory:
		err = s.limitMemory(card, request.Cgroup, request.Bytes)
	case ListProcesses:
		var found []nvml.ProcessInfo
		found, err = call(s.library, "nvmlDeviceGetComputeRunningProcesses_v2", card.GetComputeRunningProcesses)
		for _, p := range found {
			reply.Processes = append(reply.Processes, Process{PID: int(p.Pid), InstanceID: int(p.GpuInstanceId), ComputeID: int(p.ComputeInstanceId)})
		}
	default:
		err = fmt.Errorf("unknown operation %q", request.Op)
	}
	return reply, err
}
