// Package deviceplugin serves the kubelet's device plugin API, with a socket for each resource.
package deviceplugin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	corev1 "k8s.io/api/core/v1"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/gpugraft/gpugraft/claims/internal/resources"
	"github.com/gpugraft/gpugraft/internal/condition"
	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/notify"
)

// Sockets matches the names of the Server's.
const Sockets = "gpugraft-*.sock"

const (
	// handover lets the kubelet see one plugin go before the next comes. Older
	// kubelets take the end of any plugin of a resource for that of the newest.
	handover = 200 * time.Millisecond
	// missedLimit is how long the Node may lack a resource's devices before the kubelet is taken to have made that mistake.
	missedLimit = time.Minute
	// watchLimit is how long the kubelet may take to watch a plugin that has registered.
	watchLimit    = 2 * time.Second
	retryInterval = 250 * time.Millisecond
	callLimit     = 15 * time.Second
)

// Server is safe for concurrent use.
type Server struct {
	dir     string
	node    func() *corev1.Node
	log     logrus.FieldLogger
	offered atomic.Pointer[[]resources.Resource]
	changes notify.Signal
	serving *condition.Condition
	// plugins belongs to Run, and is keyed by resource.
	plugins map[string]*plugin
}

// New takes the kubelet's folder for device plugins. It does no I/O.
func New(dir string, node func() *corev1.Node, log logrus.FieldLogger) *Server {
	return &Server{dir: dir, node: node, log: log, plugins: map[string]*plugin{}, serving: condition.New(errors.New("the kubelet has not been offered the GPUs yet"))}
}

// Offer replaces all resources.
func (s *Server) Offer(offered []resources.Resource) {
	s.offered.Store(&offered)
	s.changes.Notify()
}

// Ready says why the kubelet does not know what is offered, or returns nil.
func (s *Server) Ready() error { return s.serving.Err() }

// Run is the leader's, and returns when ctx ends. folder fires when the kubelet's folder has changed.
func (s *Server) Run(ctx context.Context, folder notify.Source) {
	defer s.stop(func(string, *plugin) bool { return true })
	deadline.Sleep(ctx, handover)
	notify.Loop(ctx, 0, func() time.Duration {
		offered := s.offered.Load()
		if offered == nil {
			return 0
		}
		err := s.serve(ctx, *offered)
		if s.serving.Set(err) && err != nil && !errors.Is(err, errUnwatched) && ctx.Err() == nil {
			s.log.WithError(err).Warn("Cannot offer the GPUs to the kubelet")
		}
		if err != nil {
			return retryInterval
		}
		return 0
	}, &s.changes, folder)
}

var errUnwatched = errors.New("the kubelet has not asked for the devices yet")

func (s *Server) stop(due func(resource string, p *plugin) bool) (stopped bool) {
	for name, p := range s.plugins {
		if due(name, p) {
			p.server.Stop()
			delete(s.plugins, name)
			stopped = true
		}
	}
	return stopped
}

func (s *Server) serve(ctx context.Context, offered []resources.Resource) (err error) {
	s.stop(func(name string, p *plugin) bool {
		_, missing := os.Stat(p.socket) // A kubelet that starts removes them all.
		return missing != nil || !slices.ContainsFunc(offered, func(r resources.Resource) bool { return r.Name == name })
	})
	if s.stop(s.missed) {
		s.log.Warn("The Node lacks devices that the kubelet was offered; registering anew")
		deadline.Sleep(ctx, handover)
	}
	for _, resource := range offered {
		err = cmp.Or(err, s.serveOne(ctx, resource))
	}
	return err
}

func (s *Server) missed(name string, p *plugin) bool {
	healthy := slices.ContainsFunc(p.resource.Load().Devices, func(d resources.Device) bool { return d.Healthy })
	if node := s.node(); !healthy || p.watchers.Load() == 0 || node == nil || !node.Status.Allocatable.Name(corev1.ResourceName(name), "").IsZero() {
		p.missedSince = time.Time{}
		return false
	}
	p.missedSince = cmp.Or(p.missedSince, time.Now())
	return time.Since(p.missedSince) > missedLimit
}

func (s *Server) serveOne(ctx context.Context, resource resources.Resource) (err error) {
	p := s.plugins[resource.Name]
	if p == nil {
		if p, err = listen(ctx, filepath.Join(s.dir, "gpugraft-"+path.Base(resource.Name)+".sock"), resource, &s.changes); err != nil {
			return fmt.Errorf("the kubelet's folder takes no socket for %s: %w", resource.Name, err)
		}
		s.plugins[resource.Name] = p
	}
	if p.offer(resource); p.watchers.Load() > 0 {
		return nil
	}
	if time.Since(p.registeredAt) > watchLimit {
		if err := s.register(ctx, p); err != nil {
			return fmt.Errorf("the kubelet has not registered %s: %w", resource.Name, err)
		}
		p.registeredAt = time.Now()
		s.log.WithFields(logrus.Fields{"resource": resource.Name, "devices": len(resource.Devices)}).Info("Registered with the kubelet as a device plugin")
	}
	return errUnwatched
}

func (s *Server) register(ctx context.Context, p *plugin) error {
	connection, err := grpc.NewClient("unix://"+filepath.Join(s.dir, filepath.Base(pluginapi.KubeletSocket)), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer connection.Close()
	ctx, cancel := context.WithTimeout(ctx, callLimit)
	defer cancel()
	_, err = pluginapi.NewRegistrationClient(connection).Register(ctx, &pluginapi.RegisterRequest{
		Version: pluginapi.Version, Endpoint: filepath.Base(p.socket), ResourceName: p.resource.Load().Name, Options: options(),
	})
	return err
}
