package probe

import (
	"errors"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpugraft/gpugraft/internal/device"
)

// heartbeat is how often a watch looks for GPUs that have gone with no event.
const heartbeat = 2 * time.Second

// watch returns only with an error. A card that has no events is still looked for.
func (s *server) watch(request Request) error {
	send := func(event Event) { s.reply(request, Reply{Event: event}, nil) }
	set, err := call(s.library, "nvmlEventSetCreate", s.EventSetCreate)
	if err != nil && !lacking(err) {
		return err
	}
	cards, listening := map[string]nvml.Device{}, false
	for _, uuid := range request.Watch {
		card, err := s.byUUID(uuid)
		if err != nil {
			send(Event{GPU: uuid, Kind: device.FaultLost})
			continue
		}
		cards[uuid] = card
		supported, err := call(s.library, "nvmlDeviceGetSupportedEventTypes", card.GetSupportedEventTypes)
		if wanted := supported & (nvml.EventTypeXidCriticalError | nvml.EventTypeDoubleBitEccError); set != nil && wanted != 0 {
			err = s.do("nvmlDeviceRegisterEvents", func() nvml.Return { return card.RegisterEvents(wanted, set) })
			listening = listening || err == nil
		}
		if err != nil && !lacking(err) && !errors.Is(err, nvml.ERROR_GPU_IS_LOST) {
			return err
		}
	}
	for {
		send(Event{})
		for end := time.Now().Add(heartbeat); time.Now().Before(end); {
			if !listening || !s.awaitEvent(set, cards, send) {
				time.Sleep(time.Until(end))
			}
		}
		for uuid, card := range cards {
			if _, err := call(s.library, "nvmlDeviceGetMemoryInfo", card.GetMemoryInfo); errors.Is(err, nvml.ERROR_GPU_IS_LOST) {
				send(Event{GPU: uuid, Kind: device.FaultLost})
			}
		}
	}
}

// awaitEvent reports whether there was one. The wait itself may fail at once, as when a GPU is lost.
func (s *server) awaitEvent(set nvml.EventSet, cards map[string]nvml.Device, send func(Event)) bool {
	data, err := callWith(s.library, "nvmlEventSetWait_v2", set.Wait, uint32(heartbeat.Milliseconds()))
	if err != nil {
		return false
	}
	event := Event{Kind: device.FaultECC}
	if data.EventType&nvml.EventTypeXidCriticalError != 0 {
		event = Event{Kind: device.FaultXID, XID: data.EventData}
	}
	// The handle comes first, since a broken card may not tell its UUID.
	for uuid, card := range cards {
		if card == data.Device {
			event.GPU = uuid
		}
	}
	if event.GPU == "" {
		event.GPU, _ = call(s.library, "nvmlDeviceGetUUID", data.Device.GetUUID)
	}
	send(event)
	return true
}
