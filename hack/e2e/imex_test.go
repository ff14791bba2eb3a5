//go:build e2e

package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpugraft/gpugraft/hack/lab"
	"github.com/gpugraft/gpugraft/hack/sim"
	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/domain"
)

const (
	domainsOn  = "--set=computeDomains.enabled=true"
	definition = "customresourcedefinition/computedomains.resource.nvidia.com"
)

// useClique gives the node cards in a clique, and a driver of some version, unless the lab has started with those.
func (s scenario) useClique(version string) {
	s.t.Helper()
	s.undo(func(ctx context.Context) error {
		err := errors.Join(s.clear(ctx), reinstall(ctx))
		_, definitionErr := kubectl(ctx, "", "delete", "--ignore-not-found", definition)
		_, recordsErr := kubectl(ctx, "", "--namespace", lab.Namespace, "delete", "configmaps", "--selector", domain.RecordLabel)
		return errors.Join(err, definitionErr, recordsErr)
	})
	was := s.kernel()
	if was.GPUs[0].Clique != "" && was.Version == version {
		return
	}
	files := node.NodePath(lab.DriverHome)
	require.NoError(s.t, sim.InstallFiles(s.t.Context(), files, version))
	s.useGPUs("H100+CLIQUE:8", func(k *sim.Kernel) { k.Version = version })
	if version != was.Version {
		s.undo(func(ctx context.Context) error {
			return errors.Join(s.clear(ctx), os.RemoveAll(files+"/usr"), sim.InstallFiles(ctx, files, was.Version))
		})
	}
}

// says waits until a command of the driver's has a text, with its columns one space apart.
func (s scenario) says(text string, args ...string) {
	s.t.Helper()
	s.eventually(func(ctx context.Context) error {
		output, err := kubectl(ctx, "", append([]string{"--namespace", lab.Namespace, "exec", "daemonset/gpugraft", "--", "gpugraft"}, args...)...)
		if !strings.Contains(strings.Join(strings.Fields(output), " "), text) {
			return errors.Join(err, fmt.Errorf("gpugraft %v lacks %q:\n%s", args, text, output))
		}
		return nil
	})
}

// imexReady waits until a node has told the controller so.
func (s scenario) imexReady(n *lab.Node) {
	s.t.Helper()
	s.eventually(func(ctx context.Context) error {
		report, err := recordOf[domain.Report](ctx, domain.ReportPrefix+n.Name)
		if report.Clique == "" || report.Problem != "" {
			return errors.Join(err, fmt.Errorf("%s reports %+v", n.Name, report))
		}
		return nil
	})
}

func recordOf[R domain.Record](ctx context.Context, name string) (R, error) {
	object, err := domain.Fetch(ctx, node.kube.CoreV1().ConfigMaps(lab.Namespace), name)
	record, decodeErr := domain.Decode[R](object)
	return record, errors.Join(err, decodeErr)
}

// assigned waits until a channel is, or is free.
func (s scenario) assigned(number int, want, retiring bool) {
	s.t.Helper()
	s.eventually(func(ctx context.Context) error {
		all, err := recordOf[domain.Assignments](ctx, domain.AssignmentsName)
		var found domain.Assignment
		for _, a := range all.Channels {
			if a.Number == number {
				found = a
			}
		}
		if err != nil || (found.Number != 0) != want || found.Retiring != retiring {
			return errors.Join(err, fmt.Errorf("channel %d is %+v", number, found))
		}
		return nil
	})
}

// addDomain takes its spec. Its templates must be among the names.
func (s scenario) addDomain(name, spec string, templates ...string) {
	s.t.Helper()
	s.templates = append(s.templates, templates...)
	manifest := fmt.Sprintf("{apiVersion: %s, kind: %s, metadata: {name: %s}, spec: %s}", domain.APIVersion, domain.Kind, name, spec)
	s.eventually(func(ctx context.Context) error { // Its definition may be new.
		_, err := kubectl(ctx, "---\n"+manifest, "--namespace", s.namespace, "apply", "--filename=-")
		return err
	})
}

// oneChannel adds a domain whose template has its name.
func (s scenario) oneChannel(name string) {
	s.t.Helper()
	s.addDomain(name, "{channel: {resourceClaimTemplate: {name: "+name+"}}}", name)
}

// domainIs waits for the reason of a domain's condition, or for its status where it has none.
func (s scenario) domainIs(name, reason string) *domain.ComputeDomain {
	s.t.Helper()
	var found domain.ComputeDomain
	s.eventually(func(ctx context.Context) error {
		all, err := domain.List(ctx, node.kube, s.namespace)
		for _, found = range all {
			if ready := meta.FindStatusCondition(found.Status.Conditions, domain.Ready); found.Name == name && (ready == nil && found.Status.Status == reason || ready != nil && ready.Reason == reason) {
				return nil
			}
		}
		return errors.Join(err, fmt.Errorf("the domain %s is not %s: %+v", name, reason, all))
	})
	return &found
}

// forged returns a claim for a channel, as a tenant could write it.
func forged(config domain.Config) resourceapi.DeviceClaim {
	config.APIVersion, config.Kind = domain.APIVersion, domain.ConfigKind
	parameters, _ := json.Marshal(config)
	claim := withConfig(devices(request("channel", 1)), string(parameters))
	claim.Requests[0].Exactly.DeviceClassName, claim.Config[0].Opaque.Driver = domain.DefaultClass, device.ChannelDriver
	return claim
}

// channelOf returns the one that a container has seen, once that agrees with its audit record.
func (s scenario) channelOf(p *corev1.Pod) (number int) {
	s.t.Helper()
	var seen []string
	for _, line := range s.reports(p, "main", 1)[0].Nodes {
		if strings.HasPrefix(line, device.ChannelDir) {
			seen = append(seen, line)
		}
	}
	for _, d := range s.record(p, audit.Inject).Devices {
		number = max(number, d.Channel.Number)
	}
	require.Equal(s.t, []string{fmt.Sprintf("%s/channel%d %d:%[2]d", device.ChannelDir, number, s.kernel().ChannelMajor)}, seen)
	require.Positive(s.t, number)
	return number
}

// rank is one pod of a job. It exports a text, and can import its peer's.
type rank struct {
	scenario
	pod     *corev1.Pod
	node    *lab.Node
	channel int
	handle  string
}

func (s scenario) addRank(n *lab.Node, name string) *rank {
	r := &rank{scenario: s, node: n}
	at(n, func() { r.pod = s.start(onlyOn(n, pod(name, container("main", stay, "gpu", "job")))) })
	return r
}

func (r *rank) text() string { return "from " + r.namespace + "/" + r.pod.Name }

// wrote waits for a file of the container to have a line, and returns all of it.
func (r *rank) wrote(file, text string) (output string) {
	r.t.Helper()
	at(r.node, func() {
		r.eventually(func(context.Context) error {
			if output, _ = r.exec(r.pod, "main", "cat "+file); !strings.Contains(output, text) || strings.HasPrefix(output, "cat:") || !strings.HasSuffix(output, "\n") {
				return fmt.Errorf("%s has %q in %s", r.pod.Name, output, file)
			}
			return nil
		})
	})
	return strings.TrimSpace(output)
}

func (r *rank) sh(script string) (output string) {
	r.t.Helper()
	at(r.node, func() { output, _ = r.exec(r.pod, "main", script) })
	return strings.TrimSpace(output)
}

// export runs once the pod does.
func (r *rank) export() {
	r.t.Helper()
	at(r.node, func() { r.channel = r.channelOf(r.pod) })
	r.sh("fabric-check export '" + r.text() + "' >/tmp/handle 2>&1 &")
	r.handle = r.wrote("/tmp/handle", "")
	require.NotContains(r.t, r.handle, "error")
}

// reads waits until the daemons have found each other, and then keeps an import.
func (r *rank) reads(peer *rank) {
	r.t.Helper()
	r.eventually(func(context.Context) error {
		if got := r.sh("fabric-check read '" + peer.handle + "'"); got != peer.text() {
			return fmt.Errorf("%s reads %q of %s", r.pod.Name, got, peer.pod.Name)
		}
		return nil
	})
	r.sh("fabric-check import '" + peer.handle + "' >/tmp/import 2>&1 &")
	r.stillImports(peer)
}

func (r *rank) stillImports(peer *rank) {
	r.t.Helper()
	assert.Equal(r.t, peer.text(), r.wrote("/tmp/import", peer.text()))
	assert.Equal(r.t, peer.text(), r.sh("fabric-check read '"+peer.handle+"'"))
}

// isKeptFrom tries another job's memory, and a device node of its channel.
func (r *rank) isKeptFrom(stranger *rank) {
	r.t.Helper()
	assert.NotEqual(r.t, r.channel, stranger.channel)
	assert.Equal(r.t, "CUDA error 800", r.sh("fabric-check read '"+stranger.handle+"'"))
	var major int
	at(r.node, func() { major = r.kernel().ChannelMajor })
	const open = "rm -f /dev/own; mknod /dev/own c %d %d; head -c1 /dev/own"
	assert.Contains(r.t, r.sh(fmt.Sprintf(open, major, r.channel)), "No such device or address", "the cgroup lets it through, to a module that is not there")
	assert.Contains(r.t, r.sh(fmt.Sprintf(open, major, stranger.channel)), "Operation not permitted")
}

// imexDaemon returns the ID of its process on the node.
func (s scenario) imexDaemon() (pid string) {
	s.t.Helper()
	s.eventually(func(ctx context.Context) (err error) {
		pid, err = node.Output(ctx, "sh", "-c", `grep -lx nvidia-imex /proc/[0-9]*/comm 2>/dev/null | cut -d/ -f3`)
		if len(strings.Fields(pid)) != 1 {
			return errors.Join(err, fmt.Errorf("nvidia-imex runs as %q", pid))
		}
		return nil
	})
	return pid
}

// failOver kills the controller that leads, so that it cannot hand its Lease over, and waits for the next.
func (s scenario) failOver(nodes []*lab.Node) {
	s.t.Helper()
	holder := func(ctx context.Context) (string, error) {
		lease, err := node.kube.CoordinationV1().Leases(lab.Namespace).Get(ctx, "gpugraft-controller", metav1.GetOptions{})
		if err != nil || lease.Spec.HolderIdentity == nil {
			return "", err
		}
		return *lease.Spec.HolderIdentity, nil
	}
	var was string
	s.eventually(func(ctx context.Context) (err error) {
		was, err = holder(ctx)
		name, _, _ := strings.Cut(was, "_")
		killed := errors.New("no controller leads")
		for _, n := range nodes {
			at(n, func() {
				if found, err := find(ctx, map[string]string{"io.kubernetes.pod.name": name, "io.kubernetes.container.name": "controller"}); err == nil {
					killed = found.signal(ctx, "KILL")
				}
			})
		}
		return errors.Join(err, killed)
	})
	s.eventually(func(ctx context.Context) error {
		if now, err := holder(ctx); now == was || now == "" {
			return errors.Join(err, errors.New("no other controller leads yet"))
		}
		return nil
	})
}
