package integration

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gpugraft/gpugraft/hack/internal/checkout"
)

// shell runs a script in dir, with none of the settings of a make or a git that started the tests.
func shell(t *testing.T, dir, script string, args ...string) (string, error) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "bash", append([]string{"-euo", "pipefail", "-c",
		"unset MAKEFLAGS IMAGE ARCHES GPUGRAFT_CHECKOUT ${!GIT_@}\nexport GIT_CONFIG_GLOBAL=/dev/null\n" + script, "bash"}, args...)...)
	cmd.Dir = dir
	return checkout.Output(cmd)
}

func mustShell(t *testing.T, dir, script string, args ...string) string {
	t.Helper()
	output, err := shell(t, dir, script, args...)
	require.NoError(t, err)
	return output
}

// sourceArchive copies the source, without .git, as one who has the given umask would unpack it on the given day.
func sourceArchive(t *testing.T, umask, day string) string {
	t.Helper()
	dir := t.TempDir()
	mustShell(t, "../..", `umask "$2"
		tar -c --mtime="$3" --anchored --exclude={./.git,./bin,./dist} . | tar -x --no-same-permissions -C "$1"`, dir, umask, day)
	return dir
}

func TestReleaseIsTheSameFromAnyFolderTimeAndUmask(t *testing.T) {
	const commit = "0123456789abcdef0123456789abcdef01234567"
	release := func(umask, day string) (dir, sums string) {
		source := sourceArchive(t, umask, day)
		mustShell(t, source, `umask "$1" && make release COMMIT="$2"`, umask, commit)
		dir = filepath.Join(source, "dist/release")
		return dir, mustShell(t, dir, "sha256sum --check --quiet SHA256SUMS && cat SHA256SUMS")
	}
	dir, first := release("022", "2020-01-01")
	_, second := release("077", "2021-06-01")
	assert.Equal(t, first, second)
	assert.Equal(t, mustShell(t, dir, "sha256sum * | grep -v SHA256SUMS | sort"), mustShell(t, dir, "sort SHA256SUMS"), "every file has a checksum")

	name := strings.TrimSuffix(mustShell(t, dir, "echo *.tgz"), ".tgz")
	platform := name + "-linux-" + runtime.GOARCH
	mustShell(t, dir, `tar -xzf "$1.tar.gz"`, platform)

	t.Run("the binary has the stamp", func(t *testing.T) {
		want := fmt.Sprintf("gpugraft %s linux/%s\ncommit: %s\n", strings.TrimPrefix(name, "gpugraft-"), runtime.GOARCH, commit)
		assert.Contains(t, mustShell(t, dir, `"$1/gpugraft" version`, platform), want)
	})

	t.Run("the chart runs the image of the archive", func(t *testing.T) {
		var images []struct{ RepoTags []string }
		require.NoError(t, json.Unmarshal([]byte(mustShell(t, dir, `tar -xOf "$1.image.tar" manifest.json`, platform)), &images))
		helm, err := helmDir()
		require.NoError(t, err)
		rendered := mustShell(t, dir, `"$1/helm" template gpugraft "./$2.tgz" --kube-version 1.37.0`, helm, name)
		assert.Regexp(t, `image: "?`+images[0].RepoTags[0]+`"?\n`, rendered)
	})

	t.Run("the SBOM has the binary, its modules and glibc", func(t *testing.T) {
		sbom := mustShell(t, dir, `cat "$1.cdx.json"`, platform)
		binary, err := os.ReadFile(filepath.Join(dir, platform, "gpugraft"))
		require.NoError(t, err)
		glibc := strings.TrimPrefix(mustShell(t, dir, "getconf GNU_LIBC_VERSION"), "glibc ")
		modules := mustShell(t, "../..", `go list -deps -f '{{with .Module}}{{if not .Main}}pkg:golang/{{.Path}}@{{urlquery .Version}}{{end}}{{end}}' ./cmd/gpugraft | sort -u`)
		require.NotEmpty(t, modules)
		for _, want := range append(strings.Fields(modules), "cpe:2.3:a:gnu:glibc:"+glibc+":", fmt.Sprintf("%x", sha256.Sum256(binary))) {
			assert.Contains(t, sbom, want)
		}
	})
}

func TestReleaseRefusesAChartOfAnotherVersion(t *testing.T) {
	_, err := shell(t, sourceArchive(t, "022", "2020-01-01"), "hack/release/pack.sh 0.0.0 amd64")
	assert.ErrorContains(t, err, "needs 'version: 0.0.0'")
}

func TestStampNamesOnlyTheSourcesOwnCommit(t *testing.T) {
	const commitAll = "git init -q && git add -A && git -c user.name=test -c user.email=test@example.com commit -qm test && git rev-parse HEAD"
	outer := t.TempDir()
	inner := filepath.Join(outer, "source")
	mustShell(t, "..", `install -D release/commit.sh "$1/hack/release/commit.sh"`, inner)

	mustShell(t, outer, commitAll)
	assert.Empty(t, mustShell(t, inner, "hack/release/commit.sh"), "a source archive inside another repository")
	commit := mustShell(t, inner, commitAll)
	assert.Equal(t, commit, mustShell(t, inner, "hack/release/commit.sh"))
	assert.Equal(t, commit+"-dirty", mustShell(t, inner, "touch new.go && hack/release/commit.sh"))
}
