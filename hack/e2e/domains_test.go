//go:build e2e

package e2e

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpugraft/gpugraft/hack/lab"
	"github.com/gpugraft/gpugraft/hack/sim"
	"github.com/gpugraft/gpugraft/internal/audit"
	"github.com/gpugraft/gpugraft/internal/auditquery"
	"github.com/gpugraft/gpugraft/internal/device"
	"github.com/gpugraft/gpugraft/internal/domain"
)

// In a lab with one node, both ranks of each job are on that one.
func TestJobsInTwoDomainsRunSideBySide(t *testing.T) {
	nodes, err := node.Nodes()
	require.NoError(t, err)
	kernel, err := node.Kernel()
	require.NoError(t, err)
	if len(nodes) > 1 && (len(nodes) != 2 || !nodes[1].HasGPUs || kernel.Version != sim.IMEXVersion) {
		t.Skip("on several nodes it needs: --vm --nodes 2 --gpus H100+CLIQUE:4 --driver-version " + sim.IMEXVersion)
	}
	buildPlugin(t)
	s := begin(t)
	s.useClique(sim.IMEXVersion)
	other := s.sibling()
	values := []string{domainsOn, "--set=computeDomains.allChannelsNamespaces={" + other.namespace + "}"}
	s.upgrade(values...)
	first, last := nodes[0], nodes[len(nodes)-1]
	for _, n := range nodes {
		require.NoError(t, makeReportsDir(t.Context(), n))
		s.imexReady(n)
		s.shows(`"nvidia.com/gpu.clique": "`+sim.Clique+`"`, "node", n.Name)
	}
	s.kubectl("--namespace", lab.Namespace, "rollout", "status", "daemonset/gpugraft", "--timeout="+patience.String())
	s.addDomain("job", "{numNodes: "+fmt.Sprint(len(nodes))+", channel: {resourceClaimTemplate: {name: job}}}", "job")
	other.addDomain("job", "{channels: [{resourceClaimTemplate: {name: job}}, {resourceClaimTemplate: {name: spare}}]}", "job", "spare")
	s.domainIs("job", domain.WaitingForNodes)
	s.checkFirstPodIsNoSlower(first)

	t.Log("two jobs")
	jobs := [][2]*rank{{s.addRank(first, "rank-0"), s.addRank(last, "rank-1")}, {other.addRank(first, "rank-0"), other.addRank(last, "rank-1")}}
	eachRank := func(f func(own, peer, stranger *rank)) {
		for i, job := range jobs {
			f(job[0], job[1], jobs[1-i][1])
			f(job[1], job[0], jobs[1-i][0])
		}
	}
	eachRank(func(own, _, _ *rank) { own.export() })
	eachRank(func(own, peer, stranger *rank) { own.reads(peer); own.isKeptFrom(stranger) })
	status := s.domainIs("job", domain.Ready).Status
	require.Len(t, status.Nodes, len(nodes))
	assert.Equal(t, domain.Node{Name: first.Name, IPAddress: jobs[0][0].hostIP(), CliqueID: sim.Clique, Index: status.Nodes[0].Index, Status: domain.Ready}, status.Nodes[0])
	assert.True(t, len(nodes) == 1 || status.Nodes[0].Index != status.Nodes[1].Index)

	t.Log("a rollout that changes the IMEX pods too, and a fail-over")
	daemons := func() (pids []string) {
		for _, n := range nodes {
			at(n, func() { pids = append(pids, s.imexDaemon()) })
		}
		return pids
	}
	before, driver := daemons(), s.driver()
	s.upgrade(append(values, "--set=computeDomains.resources.requests.cpu=6m")...)
	s.driver(driver)
	s.failOver(nodes)
	s.kubectl("--namespace", lab.Namespace, "rollout", "status", "daemonset/gpugraft", "--timeout="+patience.String())
	s.oneChannel("later")
	s.domainIs("later", domain.Ready)
	eachRank(func(own, peer, stranger *rank) {
		own.stillImports(peer)
		own.isKeptFrom(stranger)
		at(own.node, func() { assert.Len(t, own.reports(own.pod, "main", 1), 1, "it has not restarted") })
	})
	assert.Equal(t, before, daemons())

	if len(nodes) == 1 {
		s.checkOperatorsView(jobs[0][0])
		s.checkForgeries(other)
		s.checkDaemonFaults(jobs[0])
		s.checkDeletedDomain(jobs[0])
	}
	t.Log("the idle IMEX pods are replaced")
	require.NoError(t, errors.Join(other.clear(t.Context()), s.clear(t.Context())))
	s.eventually(func(ctx context.Context) error {
		set, err := node.kube.AppsV1().DaemonSets(lab.Namespace).Get(ctx, "gpugraft-imex", metav1.GetOptions{})
		if err == nil && int(set.Status.UpdatedNumberScheduled) != len(nodes) {
			err = errors.New("an old IMEX pod is left")
		}
		return err
	})
	at(last, func() { require.NoError(t, verify(t.Context(), s.workloads, other.workloads)) })
}

func (r *rank) hostIP() string {
	return r.kubectl("--namespace", r.namespace, "get", "pod", r.pod.Name, "--output=jsonpath={.status.hostIP}")
}

// checkFirstPodIsNoSlower times pods from their creation to their injection. Each with a channel is its node's first.
func (s scenario) checkFirstPodIsNoSlower(n *lab.Node) {
	var took [2][]time.Duration
	for i := range 6 {
		began := time.Now() // A guest's clock may differ, by as much for both kinds.
		p := s.start(onlyOn(n, once(pod(fmt.Sprint("timed-", i), container("main", report, []string{"gpu", "job"}[:1+i%2]...)))))
		took[i%2] = append(took[i%2], s.record(p, audit.Inject).Time.Sub(began).Round(time.Millisecond))
		s.phase(p, corev1.PodSucceeded)
		s.eventually(func(ctx context.Context) error {
			report, err := recordOf[domain.Report](ctx, domain.ReportPrefix+n.Name)
			if len(report.Held) > 0 {
				err = errors.New("the node still has a channel")
			}
			return err
		})
	}
	s.t.Logf("from creation to injection: %v with a GPU, %v with a channel too", took[0], took[1])
	assert.Less(s.t, slices.Min(took[1])-slices.Min(took[0]), allow(time.Second))
}

func (s scenario) checkOperatorsView(r *rank) {
	s.t.Log("status, doctor, metrics and the audit log")
	s.says(fmt.Sprintf("channel %d job %s/rank-0-job-", r.channel, s.namespace), "status")
	s.says("IMEX is ready in the clique "+sim.Clique, "status")
	s.diagnosis([]string{"kubectl", "--namespace", lab.Namespace, "exec", "daemonset/gpugraft", "--", "gpugraft", "doctor"}, "imex ok: with 2048 channels")
	for _, broken := range s.diagnosis(s.bareDoctor("--cluster", "--kubeconfig", adminConfig), "compute-domains ok: 3 domains").Workloads {
		assert.NotContains(s.t, broken.Namespace, s.namespace, "only other tests have left objects that would break: %+v", broken)
	}
	assert.Contains(s.t, s.runbook("Channels are running out"), r.namespace)
	assert.Regexp(s.t, `gpugraft-controller-\S+ +1/1`, s.runbook("The controller is not working"))
	held := askAudit[auditquery.Holding](s, "held", "--namespace", s.namespace)
	assert.True(s.t, slices.ContainsFunc(held, func(h auditquery.Holding) bool {
		return h.Access == auditquery.Channel && h.Device.Channel.Number == r.channel
	}), held)
	gpus, err := published(s.t.Context())
	require.NoError(s.t, err)
	assert.Equal(s.t, sim.Clique, *gpus[0].Attributes["clique"].StringValue)

	scrape, err := s.driver().get(s.t.Context(), "/metrics")
	require.NoError(s.t, err)
	for ip := range strings.FieldsSeq(s.kubectl("--namespace", lab.Namespace, "get", "pods", "--selector=app.kubernetes.io/name=gpugraft-controller", "--output=jsonpath={.items[*].status.podIP}")) {
		text, _ := httpGet(s.t.Context(), ip, "/metrics") // The one that was killed may not be back.
		scrape += text
	}
	for _, query := range queriesOf(s.t, "domain-alerts.yaml") {
		assert.Empty(s.t, lacks(scrape, query), query)
	}
	assert.NotContains(s.t, scrape, `device="imex-`, "a slot is no GPU")

	own := s.kubectl("--namespace", lab.Namespace, "get", "pods", "--selector", driverPods.LabelSelector, "--output=name")
	records := s.asDriver(&authenticationv1.BoundObjectReference{APIVersion: "v1", Kind: "Pod", Name: strings.TrimPrefix(own, "pod/")}).CoreV1().ConfigMaps(lab.Namespace)
	assignments, err := domain.Fetch(s.t.Context(), records, domain.AssignmentsName)
	require.NoError(s.t, err)
	assert.ErrorContains(s.t, domain.Store(s.t.Context(), records, domain.AssignmentsName, assignments, domain.Assignments{}), "only the report of its own node")
	assert.ErrorContains(s.t, domain.Store(s.t.Context(), records, domain.ReportPrefix+"other", nil, domain.Report{}), "only the report of its own node")
}

// checkForgeries takes a namespace that may have all channels.
func (s scenario) checkForgeries(trusted scenario) {
	s.t.Log("claims and domains that must not work")
	own, theirs := string(s.domainIs("job", domain.Ready).UID), string(trusted.domainIs("job", domain.Ready).UID)
	s.addDomain("greedy", "{channel: {allocationMode: All, resourceClaimTemplate: {name: greedy}}}", "greedy")
	trusted.addDomain("slurm", "{channel: {allocationMode: All, resourceClaimTemplate: {name: slurm}}}", "slurm")
	s.addDomain("clash", "{channel: {resourceClaimTemplate: {name: gpu}}}")
	s.template("theirs", forged(domain.Config{DomainID: theirs, ChannelRef: "job"}))
	s.template("by-hand", forged(domain.Config{DomainID: own, AllocationMode: domain.All}))
	refusals := map[string]string{"theirs": "no ComputeDomain in the namespace " + s.namespace, "by-hand": "would open every tenant's channel", "greedy": "allChannelsNamespaces"}
	var refused []*corev1.Pod
	for name := range refusals {
		refused = append(refused, s.start(pod(name, container("main", stay, name))))
	}
	// It makes no report, which would list each of its device nodes.
	all := trusted.start(pod("slurm", container("main", "trap 'exit 0' TERM; sleep 3600 & wait", "slurm")))
	spare := trusted.start(pod("spare", container("main", stay, "spare")))
	assert.Contains(s.t, s.domainIs("greedy", "AllChannelsNotAllowed").Trouble(), s.namespace)
	s.domainIs("clash", "TemplateNameTaken")
	s.why("greedy", "compute-domain", "would open every tenant's channel")
	s.why("greedy", "compute-domain", "would open every tenant's channel", s.tenant())
	for _, p := range refused {
		s.event(p.Name, refusals[p.Name])
		assert.Empty(s.t, s.records(p, audit.Inject))
		s.delete(p)
	}
	s.kubectl("--namespace", s.namespace, "delete", "computedomain", "clash")

	trusted.prints(all, "main", "ls "+device.ChannelDir+" | wc -l", "2048\n")
	assert.Equal(s.t, 2047, trusted.record(all, audit.Inject).DeviceNodes[0].Further)
	number := trusted.channelOf(spare)
	trusted.prints(spare, "main", "ls /dev/nvidia*", fmt.Sprintln("channel"+fmt.Sprint(number))) // There is no channel0, which some scripts look for.
	trusted.delete(all)

	s.t.Log("the standby gives a channel too")
	restore := s.removeDriver()
	trusted.crash(spare, "main")
	assert.Equal(s.t, trusted.reports(spare, "main", 1)[0], trusted.reports(spare, "main", 2)[1])
	restore()
	s.shows("gpu.nvidia.com", "resourceclaimtemplate", "gpu")
}

func (s scenario) checkDaemonFaults(job [2]*rank) {
	s.t.Log("the daemon hangs, and then crashes")
	s.driverReady()
	s.says("IMEX is ready", "status")
	daemon := s.imexDaemon()
	require.NoError(s.t, node.Kill(s.t.Context(), "STOP", daemon))
	waiting := s.start(pod("waiting", container("main", stay, "job")))
	assert.Contains(s.t, s.domainIs("job", "NodeNotReady").Trouble(), "on the node lab, nvidia-imex does not answer")
	s.event("rank-0", "The ComputeDomain job is not ready")
	s.why("waiting", "compute-domain", "does not answer")
	assert.Contains(s.t, s.runbook("IMEX is not ready"), "does not answer")
	assert.Empty(s.t, s.records(waiting, audit.Inject))

	require.NoError(s.t, node.Kill(s.t.Context(), "KILL", daemon))
	assert.Equal(s.t, job[0].channel, s.channelOf(waiting))
	s.delete(waiting)
	job[0].wrote("/tmp/import", "CUDA error 700")
	s.event("rank-1", "nvidia-imex has started anew")
	s.domainIs("job", domain.Ready)
}

func (s scenario) checkDeletedDomain(job [2]*rank) {
	s.t.Log("a domain is deleted under its pods, and one of those by force")
	s.kubectl("--namespace", s.namespace, "delete", "computedomain", "job")
	s.oneChannel("job")
	s.domainIs("job", domain.Ready)
	next := s.start(pod("next", container("main", stay, "job")))
	assert.Greater(s.t, s.channelOf(next), job[0].channel)
	s.crash(job[1].pod, "main")
	assert.Equal(s.t, s.reports(job[1].pod, "main", 1)[0], s.reports(job[1].pod, "main", 2)[1])
	s.assigned(job[0].channel, true, false)

	release := s.linger(job[0].pod)
	s.forceDelete(job[0].pod)
	s.delete(job[1].pod)
	s.assigned(job[0].channel, true, true)
	s.oneChannel("witness") // The controller has been through another pass once this is ready.
	s.domainIs("witness", domain.Ready)
	s.assigned(job[0].channel, true, true)
	release()
	s.assigned(job[0].channel, false, false)
}
