package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/gpugraft/gpugraft/claims"
	"github.com/gpugraft/gpugraft/cmd/internal/service"
	"github.com/gpugraft/gpugraft/gpu"
	"github.com/gpugraft/gpugraft/internal/condition"
	"github.com/gpugraft/gpugraft/internal/control"
	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/device"
)

const maxReasonLength = 200

// controlAPI is what status, top, quarantine, clear, reset and the standby talk to. It names pods and
// changes what is offered, so it is kept off the network.
type controlAPI struct {
	driver *claims.Driver
	gpus   *gpu.Manager
	ready  func() error
}

// termination is the answer of claims.Driver.Terminating.
type termination struct {
	Deadline    time.Time `json:"deadline"`
	Terminating bool      `json:"terminating"`
}

// handler also serves all that the public one does.
func (c controlAPI) handler(public http.Handler) http.Handler {
	mux := http.NewServeMux()
	mux.Handle("/", public)
	mux.HandleFunc("GET /status", func(w http.ResponseWriter, _ *http.Request) {
		node, err := c.driver.Status()
		node.Version = currentStamp().version
		for _, problem := range []error{c.ready(), err} {
			if problem != nil {
				node.Problems = append(node.Problems, strings.Split(problem.Error(), "\n")...)
			}
		}
		_ = json.NewEncoder(w).Encode(node)
	})
	mux.HandleFunc("GET /top", func(w http.ResponseWriter, _ *http.Request) { _ = json.NewEncoder(w).Encode(c.driver.Top()) })
	mux.HandleFunc("GET /terminating", func(w http.ResponseWriter, r *http.Request) {
		query := r.URL.Query()
		end, ok := c.driver.Terminating(r.Context(), device.Pod{Namespace: query.Get("namespace"), Name: query.Get("name"), UID: query.Get("uid")})
		_ = json.NewEncoder(w).Encode(termination{end, ok})
	})
	mux.HandleFunc("POST /quarantine", c.onGPU(func(card device.GPU, r *http.Request) (string, error) {
		reason := r.URL.Query().Get("reason")
		if len(reason) > maxReasonLength {
			return "", fmt.Errorf("the reason has %d bytes, and the limit is %d", len(reason), maxReasonLength)
		}
		return "takes no new work until you run gpugraft clear; pods that have it keep it", c.gpus.Quarantine(card, reason)
	}))
	mux.HandleFunc("POST /clear", c.onGPU(func(card device.GPU, _ *http.Request) (string, error) {
		if _, troubled := card.Trouble(); !troubled {
			return "has no fault, and is not in quarantine", nil
		}
		return "is cleared", c.gpus.Clear(card)
	}))
	mux.HandleFunc("POST /reset", c.onGPU(func(card device.GPU, r *http.Request) (string, error) {
		if err := c.driver.Reset(r.Context(), card); err != nil {
			return "", fmt.Errorf("cannot reset %s: %w", card.Name, err)
		}
		outcome := "has been reset, and has passed its self-test"
		if card.Quarantine.Kind != "" && !card.Resetting {
			outcome += "; it stays in quarantine until you run gpugraft clear"
		}
		return outcome, nil
	}))
	return mux
}

func (c controlAPI) onGPU(act func(device.GPU, *http.Request) (string, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		_ = http.NewResponseController(w).SetWriteDeadline(time.Now().Add(resetLimit))
		card, err := c.find(r.URL.Query().Get("gpu"))
		var outcome string
		if err == nil {
			c.driver.NoticeTroubles() // A fault that is cleared may be younger than the driver's last look.
			outcome, err = act(card, r)
			c.driver.NoticeTroubles()
		}
		if err != nil {
			http.Error(w, err.Error(), http.StatusConflict)
			return
		}
		_, _ = fmt.Fprintf(w, "%s (%s) %s\n", card.Name, card.UUID, outcome)
	}
}

func (c controlAPI) find(name string) (device.GPU, error) {
	selector, err := device.ParseSelector(name)
	if err != nil {
		return device.GPU{}, err
	}
	inventory, err := c.gpus.Inventory()
	if err != nil {
		return device.GPU{}, err
	}
	switch matches := slices.DeleteFunc(inventory.All(), func(card device.GPU) bool { return !selector.Matches(card) }); len(matches) {
	case 0:
		return device.GPU{}, fmt.Errorf("this node has no GPU %s; gpugraft status lists them", selector)
	case 1:
		return matches[0], nil
	}
	return device.GPU{}, fmt.Errorf("a lost GPU had the index %s too; name the GPU by its UUID", selector)
}

// serveControl never fails the driver: a full disk must not keep containers from their GPUs.
func serveControl(ctx context.Context, stateDir string, handler http.Handler, log logrus.FieldLogger) error {
	for failure := condition.New(nil); ctx.Err() == nil; deadline.Sleep(ctx, 10*time.Second) {
		listener, err := control.Listen(ctx, stateDir)
		if err == nil {
			err = service.Serve(ctx, listener, handler)
		}
		if failure.Set(err) && err != nil {
			log.WithError(err).Warn("Cannot serve gpugraft status, quarantine, clear and reset")
		}
	}
	return nil
}
