package probe

import (
	"cmp"
	"errors"
	"maps"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/device"
)

const (
	// lostInterval is how often a watch looks for GPUs that have gone with no event.
	lostInterval = 2 * time.Second
	// Heartbeat is how often it says that it is alive. It does so at multiples of this time, as deadline.Beat counts them.
	Heartbeat = 2 * lostInterval
)

// isLost makes a call that has to reach the card.
func (lib library) isLost(card nvml.Device) bool {
	_, err := call(lib, "nvmlDeviceGetMemoryInfo", card.GetMemoryInfo)
	return errors.Is(err, nvml.ERROR_GPU_IS_LOST)
}

// watch never returns. Its heartbeat is an Event of no GPU, which has a NoEventsReason if the wait for events has failed.
// A card that gives no events costs only its own, and is still looked for.
func (s *server) watch(request Request) {
	send := func(event Event) { s.reply(request, Reply{Event: event}, nil) }
	cards := map[string]nvml.Device{}
	for _, uuid := range request.Watch {
		if card, err := s.byUUID(uuid); err == nil {
			cards[uuid] = card
		} else if errors.Is(err, nvml.ERROR_GPU_IS_LOST) {
			send(Event{GPU: uuid, Kind: device.FaultLost})
		} else {
			send(Event{GPU: uuid, NoEventsReason: err.Error()})
		}
	}
	set := s.listen(maps.Clone(cards), send)
	var (
		beat, last Event
		sent       time.Time
	)
	for {
		if now := time.Now().Truncate(Heartbeat); beat != last || !now.Equal(sent) {
			send(beat)
			last, sent = beat, now
		}
		beat = Event{}
		end := time.Now().Add(deadline.Beat(lostInterval) + time.Millisecond)
		for set != nil {
			err := s.awaitEvent(set, cards, end, send)
			if err != nil && !errors.Is(err, nvml.ERROR_TIMEOUT) {
				beat.NoEventsReason = err.Error()
			}
			if err != nil || time.Now().After(end) {
				break
			}
		}
		time.Sleep(time.Until(end))
		for uuid, card := range cards {
			if s.isLost(card) {
				send(Event{GPU: uuid, Kind: device.FaultLost})
				delete(cards, uuid)
			}
		}
	}
}

// listen returns nil if no card gives events. A failed registration may spoil the set, so that is made anew without the card.
func (s *server) listen(cards map[string]nvml.Device, send func(Event)) nvml.EventSet {
	if len(cards) == 0 {
		return nil
	}
	set, setErr := call(s.library, "nvmlEventSetCreate", s.EventSetCreate)
	for uuid, card := range cards {
		supported, err := call(s.library, "nvmlDeviceGetSupportedEventTypes", card.GetSupportedEventTypes)
		if err = cmp.Or(setErr, err); err == nil {
			err = s.do("nvmlDeviceRegisterEvents", func() nvml.Return {
				return card.RegisterEvents(supported&(nvml.EventTypeXidCriticalError|nvml.EventTypeDoubleBitEccError), set)
			})
		}
		if err != nil {
			send(Event{GPU: uuid, NoEventsReason: err.Error()})
			if delete(cards, uuid); setErr == nil {
				_ = s.do("nvmlEventSetFree", set.Free)
			}
			return s.listen(cards, send)
		}
		if supported&nvml.EventTypeXidCriticalError == 0 {
			send(Event{GPU: uuid, NoEventsReason: "NVML has no XID events for it"})
		}
	}
	return set
}

// awaitEvent returns nil if there was one. The wait itself may fail at once, as when a GPU is lost.
func (s *server) awaitEvent(set nvml.EventSet, cards map[string]nvml.Device, until time.Time, send func(Event)) error {
	data, err := callWith(s.library, "nvmlEventSetWait_v2", set.Wait, uint32(max(time.Until(until), 0).Milliseconds()+1))
	if err != nil {
		return err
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
	return nil
}
