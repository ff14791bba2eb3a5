package probe

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"sync"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

// Serve loads the NVML library at path, and answers the requests from in.
func Serve(path string, in io.Reader, out io.Writer) error {
	lib := library{nvml.New(nvml.WithLibraryPath(path))}
	if status := lib.Init(); status != nvml.SUCCESS {
		return fmt.Errorf("initialise %s: %w", path, status)
	}
	// There is no Shutdown: the process exits, which closes its handles.

	s := &server{library: lib, out: json.NewEncoder(out), cards: map[string]*sync.RWMutex{}}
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

	mu  sync.Mutex
	out *json.Encoder
	// A card's lock keeps a destroyed instance's handle from being used.
	cards map[string]*sync.RWMutex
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

func (s *server) lockOf(uuid string) *sync.RWMutex {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.cards[uuid] = cmp.Or(s.cards[uuid], &sync.RWMutex{})
	return s.cards[uuid]
}

func (s *server) serve(request Request) (reply Reply, err error) {
	card, err := s.byUUID(request.GPU)
	if err != nil {
		return Reply{}, err
	}
	switch request.Op {
	case Find, Create:
		lock := s.lockOf(request.GPU)
		lock.RLock()
		defer lock.RUnlock()
		reply.Instance, err = s.instanceAt(card, request.Profile, request.Start, request.Op == Create)
	case Destroy:
		reply.Instance, err = s.destroy(card, request, s.lockOf(request.GPU))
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
