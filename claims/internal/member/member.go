// Package member is a node's part in compute domains: it offers slots, finds each claim's channel,
// keeps the node's place among its clique's IMEX daemons, and reports to the controller.
package member

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v5"
	"github.com/sirupsen/logrus"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/gpugraft/gpugraft/claims/internal/allocation"
	"github.com/gpugraft/gpugraft/claims/internal/entitle"
	"github.com/gpugraft/gpugraft/claims/internal/events"
	"github.com/gpugraft/gpugraft/claims/internal/informer"
	"github.com/gpugraft/gpugraft/claims/internal/state"
	"github.com/gpugraft/gpugraft/internal/condition"
	"github.com/gpugraft/gpugraft/internal/deadline"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/domain"
	"github.com/gpugraft/gpugraft/internal/eventreason"
	"github.com/gpugraft/gpugraft/internal/notify"
)

const (
	// No event tells of a daemon that hangs, so it is asked this often while a pod has a channel.
	busyInterval = 5 * time.Second
	// One that is not ready is asked again after pauses from firstRetry to lastRetry.
	firstRetry, lastRetry = 250 * time.Millisecond, 8 * time.Second
)

// IMEX is the part of a *gpu.Manager that runs or asks the daemon.
type IMEX interface {
	IMEX(ctx context.Context) device.IMEX
	KeepIMEX(ctx context.Context, peers device.Peers, demand device.Demand) error
	RetireIMEX(ctx context.Context, demand device.Demand, end func() error) error
}

// Options configure a Member.
type Options struct {
	Client kubernetes.Interface
	// Namespace is gpugraft's own, and has the records.
	Namespace, NodeName string
	// Supervised is false where the node's own service is the daemon.
	Supervised bool
	State      *state.State
	IMEX       IMEX
	Demand     device.Demand
	// OtherDriver is set while NVIDIA's driver serves the node's channels.
	OtherDriver *condition.Condition
	Events      *events.Recorder
	Log         logrus.FieldLogger
}

// Member is safe for concurrent use. Only the leader runs it, but any instance prepares claims through it.
type Member struct {
	opts    Options
	records typedcorev1.ConfigMapInterface
	changes notify.Signal
	// said is the last report, or nil.
	said atomic.Pointer[domain.Report]
	// askAt is when the daemon is next to be asked, in nanoseconds.
	askAt atomic.Int64

	// These are Run's.
	daemon  device.IMEX
	retries *backoff.ExponentialBackOff
	// started is when the daemon that was last seen to run did.
	started time.Time
	// clique watches the record of the clique cliqueID, until leaveClique is called.
	clique      *informer.Informer[*corev1.ConfigMap]
	cliqueID    string
	leaveClique context.CancelFunc
}

// New does no I/O.
func New(opts Options) *Member {
	return &Member{opts: opts, records: opts.Client.CoreV1().ConfigMaps(opts.Namespace), retries: deadline.Backoff(firstRetry, lastRetry), leaveClique: func() {}}
}

func (m *Member) watch(name string) *informer.Informer[*corev1.ConfigMap] {
	return informer.New(m.opts.Client, m.records, informer.Named(name), &corev1.ConfigMap{}, informer.Whole, func(*corev1.ConfigMap) { m.changes.Notify() })
}

// Run keeps the daemon and the node's report until ctx ends, and leaves both as they are.
func (m *Member) Run(ctx context.Context) {
	defer m.opts.State.GPUs.OnChange(func() { m.askAt.Store(0); m.changes.Notify() })()
	var own *informer.Informer[*corev1.ConfigMap]
	failure, retry := condition.New(nil), deadline.Backoff(firstRetry, lastRetry)
	notify.Loop(ctx, notify.Burst, func() time.Duration {
		// Without the holders, no channel can be told to be unused.
		if m.opts.State.Holders.WaitConnected(ctx) != nil {
			return 0
		}
		now := m.opts.State.Snapshot()
		if now.Node == nil || !now.Scanned || own == nil && now.InventoryErr == nil && len(now.Inventory.All()) == 0 {
			return 0
		}
		if own == nil {
			if own = m.watch(m.reportName()); !own.Start(ctx) {
				return 0
			}
		}
		err := m.pass(ctx, now, own.Get(m.opts.Namespace, m.reportName()))
		if failure.Set(err) && err != nil && ctx.Err() == nil {
			m.opts.Log.WithError(err).Error("Cannot keep the node's part in compute domains")
		}
		if err != nil {
			deadline.Sleep(ctx, retry.NextBackOff())
			return time.Millisecond
		}
		retry.Reset()
		return max(time.Until(time.Unix(0, m.askAt.Load())), time.Millisecond)
	}, &m.changes, &m.opts.State.Changes, &m.opts.State.Store.Changes, &m.opts.OtherDriver.Changes)
}

// pass takes the report that the API server was last known to have.
func (m *Member) pass(ctx context.Context, now state.Snapshot, stored *corev1.ConfigMap) error {
	last, _ := domain.Decode[domain.Report](stored)
	held := m.held(last.Held)
	clique, cliqueErr := now.Inventory.Clique()
	m.ask(ctx, len(held) > 0, last.Held == nil && held != nil)

	next := domain.Report{Clique: clique, Address: addressOf(now.Node), Channels: m.daemon.Channels, Held: held, PreparedAt: last.PreparedAt}
	// A node keeps its index while its GPUs are away, and while a job still needs the daemon that has it.
	if len(held) > 0 && m.daemon.Peers.Clique != "" {
		next.Clique = m.daemon.Peers.Clique
	} else if cliqueErr != nil {
		next.Clique = last.Clique
	}
	other := m.opts.OtherDriver.Err()
	next.Supervised = m.opts.Supervised && next.Clique != "" && other == nil
	if next.Supervised && next.Clique == m.daemon.Peers.Clique {
		next.Index = new(m.daemon.Peers.Index)
	}

	// The daemon holds the kernel module. A pod that has come before the cordon must still be able to start.
	paused := now.Pause.Reason != "" && len(held) == 0 && !slices.ContainsFunc(now.Pods, entitle.Pod.HasSlot)
	problem := cmp.Or(other, now.InventoryErr, cliqueErr)
	switch {
	case problem != nil || next.Clique == "":
	case paused:
		problem = errors.New("the NVIDIA driver is let go of, since " + now.Pause.Reason)
	case next.Supervised && !next.Address.IsValid():
		problem = errors.New("the Node has no InternalIP for its IMEX daemon")
	default:
		problem = m.daemon.Err
	}
	if problem != nil {
		next.Problem = problem.Error()
	}
	if was := m.said.Swap(&next); was == nil || was.Problem != next.Problem {
		m.opts.Log.WithFields(logrus.Fields{"clique": next.Clique, "problem": next.Problem}).Info("The node's state for compute domains has changed")
	}

	peers, err := m.peers(ctx, next)
	if err != nil {
		return err
	}
	if paused {
		peers = device.Peers{}
	}
	ctx, cancel := context.WithTimeout(ctx, allocation.APITimeout)
	defer cancel()
	if err = m.opts.IMEX.KeepIMEX(ctx, peers, m.opts.Demand); domain.Holds(stored, next) {
		return err
	}
	return errors.Join(err, m.report(ctx, func(report *domain.Report) {
		next := next
		next.Held, next.PreparedAt = report.Held, report.PreparedAt
		*report = next
	}))
}

// ask looks at the daemon if that is due, and tells the pods of one that has started anew under them.
func (m *Member) ask(ctx context.Context, busy, now bool) {
	if due := m.askAt.Load(); !now && time.Now().UnixNano() < due {
		return
	}
	soon := time.Now().Add(busyInterval).UnixNano()
	m.askAt.Store(soon) // A change during the query sets it back.
	m.daemon = m.opts.IMEX.IMEX(ctx)
	if inventory, _ := m.opts.State.GPUs.Inventory(); m.daemon.Err != nil && slices.ContainsFunc(inventory.GPUs, func(card device.GPU) bool { return card.Clique != "" }) {
		m.askAt.CompareAndSwap(soon, time.Now().Add(m.retries.NextBackOff()).UnixNano())
	} else if m.retries.Reset(); !busy {
		m.askAt.CompareAndSwap(soon, time.Now().Add(notify.Resync).UnixNano())
	}
	if m.daemon.Err != nil || m.daemon.Started.Equal(m.started) {
		return
	}
	if !m.started.IsZero() {
		m.warnOfRestart()
	}
	m.started = m.daemon.Started
}

func (m *Member) warnOfRestart() {
	for _, holder := range m.opts.State.Holders.OfSlots() {
		if record, ok := m.opts.State.Store.Prepared(holder.ClaimUID); ok && holder.Channel.Number != 0 && record.PreparedAt.Before(m.daemon.Started) {
			m.opts.Events.OnPod(holder.Container.Pod, corev1.EventTypeWarning, eventreason.IMEXRestarted,
				fmt.Sprintf("nvidia-imex has started anew on %s, which ends all imports from and to that node; restart the job", m.opts.NodeName))
		}
	}
}

// peers returns the zero value until the controller has given the node a place in its clique.
func (m *Member) peers(ctx context.Context, report domain.Report) (device.Peers, error) {
	if !report.Supervised {
		m.leaveClique()
		m.cliqueID = ""
		return device.Peers{}, nil
	}
	name := domain.CliquePrefix + report.Clique
	if m.cliqueID != report.Clique {
		m.leaveClique()
		ctx, m.leaveClique = context.WithCancel(ctx)
		if m.clique, m.cliqueID = m.watch(name), report.Clique; !m.clique.Start(ctx) {
			return device.Peers{}, ctx.Err()
		}
	}
	clique, _ := domain.Decode[domain.Clique](m.clique.Get(m.opts.Namespace, name)) // The controller tells of one that is damaged.
	peers := device.Peers{Clique: report.Clique, Index: slices.Index(clique.Places, domain.Place{Node: m.opts.NodeName, Address: report.Address})}
	if peers.Index < 0 {
		return device.Peers{}, nil
	}
	peers.Addresses = make([]string, len(clique.Places))
	for i, place := range clique.Places {
		if place.Address.IsValid() {
			peers.Addresses[i] = place.Address.WithZone("").String() // A zone can be any text.
		}
	}
	return peers, nil
}

func addressOf(node *corev1.Node) netip.Addr {
	for _, address := range node.Status.Addresses {
		if ip, err := netip.ParseAddr(address.Address); err == nil && address.Type == corev1.NodeInternalIP {
			return ip
		}
	}
	return netip.Addr{}
}

// Retire calls end, which is to end the daemon's supervisor, unless a claim or a container has a channel.
func (m *Member) Retire(ctx context.Context, end func() error) error {
	if err := m.opts.State.Holders.WaitConnected(ctx); err != nil {
		return err
	}
	return m.opts.IMEX.RetireIMEX(ctx, m.opts.Demand, end)
}
