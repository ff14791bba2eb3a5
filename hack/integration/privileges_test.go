package integration

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/yaml"
)

// documented returns the rows of the table in SECURITY.md that has the given
// first heading, without their last column, which gives the reason.
func documented(t *testing.T, heading string) (rows []string) {
	text, err := os.ReadFile("../../SECURITY.md")
	require.NoError(t, err)
	table := regexp.MustCompile(`(?m)^\| ` + heading + ` \|.*\n\| -.*\n((?:\|.*\n)+)`).FindStringSubmatch(string(text))
	require.NotNil(t, table, heading)
	for line := range strings.Lines(strings.ReplaceAll(table[1], "`", "")) {
		cells := strings.Split(strings.Trim(line, "| \n"), " | ")
		rows = append(rows, strings.Join(cells[:len(cells)-1], " | "))
	}
	return rows
}

func privilegesOf(pod corev1.PodSpec) (privileges []string) {
	note := func(name string, has bool) {
		if has {
			privileges = append(privileges, name)
		}
	}
	note("hostPID", pod.HostPID)
	note("hostIPC", pod.HostIPC)
	note("hostNetwork", pod.HostNetwork)
	note("token", pod.AutomountServiceAccountToken == nil || *pod.AutomountServiceAccountToken)
	for _, c := range append(pod.InitContainers, pod.Containers...) {
		context := c.SecurityContext
		note("privileged", context.Privileged != nil && *context.Privileged)
		note("capabilities", context.Capabilities != nil && len(context.Capabilities.Add) > 0)
		note("writable root", context.ReadOnlyRootFilesystem == nil || !*context.ReadOnlyRootFilesystem)
		for _, port := range c.Ports {
			note("hostPort", port.HostPort != 0)
		}
	}
	return privileges
}

func mountsOf(t *testing.T, name string, pod corev1.PodSpec) (rows []string) {
	paths := map[string]string{}
	for _, volume := range pod.Volumes {
		require.NotNil(t, volume.HostPath, volume.Name)
		paths[volume.Name] = volume.HostPath.Path
	}
	for _, c := range append(pod.InitContainers, pod.Containers...) {
		for _, mount := range c.VolumeMounts {
			access := map[bool]string{true: "read-only", false: "read and write"}[mount.ReadOnly]
			if mount.MountPropagation != nil && *mount.MountPropagation == corev1.MountPropagationBidirectional {
				access += ", and mount"
			}
			rows = append(rows, fmt.Sprintf("%s | %s | %s", paths[mount.Name], name, access))
		}
	}
	return rows
}

func TestPodsHaveExactlyThePrivilegesMountsAndRightsInSECURITY(t *testing.T) {
	manifests, err := render(t, "1.37.0", "openshift.scc=privileged", "monitoring.podMonitor=true", domainsOn,
		"health.reset=true", "vfio.enabled=true", "vfio.rebind=true")
	require.NoError(t, err)
	var pods, mounts, rights []string
	for document := range strings.SplitSeq(manifests, "\n---\n") {
		var object struct {
			metav1.TypeMeta
			Metadata metav1.ObjectMeta
			Rules    []rbacv1.PolicyRule
			RoleRef  rbacv1.RoleRef
		}
		require.NoError(t, yaml.Unmarshal([]byte(document), &object))
		switch name := object.Metadata.Name; object.Kind {
		case "DaemonSet", "Deployment":
			var set appsv1.DaemonSet // A Deployment has its template in the same place.
			require.NoError(t, yaml.Unmarshal([]byte(document), &set))
			pods = append(pods, name+" | "+strings.Join(privilegesOf(set.Spec.Template.Spec), ", "))
			mounts = append(mounts, mountsOf(t, name, set.Spec.Template.Spec)...)
		case "ClusterRole", "Role":
			scope := map[string]string{"ClusterRole": "cluster", "Role": "own namespace"}[object.Kind]
			switch name {
			case "gpugraft-viewer":
				scope = "the viewer role"
			case "gpugraft-controller":
				scope += ", for the controller"
			}
			for _, rule := range object.Rules {
				rights = append(rights, fmt.Sprintf("%s | %s | %s", strings.Join(append(rule.Resources, rule.NonResourceURLs...), ", "), strings.Join(rule.Verbs, ", "), scope))
			}
		case "ClusterRoleBinding", "RoleBinding":
			assert.Equal(t, name, object.RoleRef.Name, "it binds a role that the chart does not make")
		case "Pod", "StatefulSet", "Job", "CronJob":
			t.Errorf("SECURITY.md says nothing of the %s %s", object.Kind, name)
		}
	}
	assert.ElementsMatch(t, documented(t, "pod"), pods)
	assert.ElementsMatch(t, documented(t, "host path"), mounts)
	assert.ElementsMatch(t, documented(t, "API resource"), rights)
}
