package image

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

// Image is an image before it is packed.
type Image struct {
	Tree   Tree
	Arch   string
	Config v1.Config
}

const (
	driverPath = "usr/bin/gpugraft"
	helperPath = driverPath + "-helper"
)

// nvmlNeeds are the parts of glibc that NVIDIA's libraries are linked against.
var nvmlNeeds = []string{"libc.so.6", "libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1"}

// Processors is in the driver's image. Go sets memory aside for each of a node's cores as a
// program starts, and a GPU node has hundreds. The driver mostly waits, and needs no more than these.
const Processors = "GOMAXPROCS=2"

// Driver returns the driver's image: the two programs, glibc from the compiler cc
// that built them, and their licences. deploy/Dockerfile repeats its Config.
func Driver(ctx context.Context, checkoutRoot, binary, helper, cc string) (Image, error) {
	tree := Tree{}
	arch, err := tree.AddProgram(ctx, cc, driverPath, binary)
	if err != nil {
		return Image{}, err
	}
	_, err = tree.AddProgram(ctx, cc, helperPath, helper)
	if err := errors.Join(err, tree.AddNVMLNeeds(ctx, cc), tree.AddFile("usr/share/doc/gpugraft/LICENSE", filepath.Join(checkoutRoot, "LICENSE"), 0o644)); err != nil {
		return Image{}, err
	}
	for _, notice := range []string{"/usr/share/doc/libc6/copyright", "/usr/share/licenses/glibc/LICENSES"} {
		if data, err := os.ReadFile(notice); err == nil {
			tree["usr/share/doc/glibc/copyright"] = Entry{Data: data, Mode: 0o644}
		}
	}
	env := []string{"PATH=/usr/bin", "GPUGRAFT_HELPER=/" + helperPath, Processors}
	return Image{Tree: tree, Arch: arch, Config: v1.Config{Entrypoint: []string{"/" + driverPath}, Cmd: []string{"run"}, Env: env}}, nil
}

// AddNVMLNeeds adds the libraries without which NVIDIA's do not load.
func (t Tree) AddNVMLNeeds(ctx context.Context, cc string) error {
	return t.AddLibraries(ctx, cc, nvmlNeeds...)
}

// Save writes an archive that `docker load`, `ctr images import` and skopeo read.
func (i Image) Save(path, reference string) error {
	tag, err := name.NewTag(reference)
	if err != nil {
		return fmt.Errorf("the image's name: %w", err)
	}
	archive, err := i.Tree.Tar()
	if err != nil {
		return err
	}
	layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(archive)), nil }, tarball.WithCompressedCaching)
	if err != nil {
		return err
	}
	packed, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{OS: "linux", Architecture: i.Arch, Config: i.Config, RootFS: v1.RootFS{Type: "layers"}})
	if err == nil {
		packed, err = mutate.AppendLayers(packed, layer)
	}
	if err != nil {
		return err
	}
	return tarball.WriteToFile(path, tag, packed)
}

// Push sends saved images, one for each architecture, to a registry under one
// tag, and returns the digest. It logs in with Docker's or Podman's credentials.
func Push(ctx context.Context, reference string, archives ...string) (string, error) {
	tag, err := name.NewTag(reference, name.StrictValidation)
	if err != nil {
		return "", fmt.Errorf("the image's name must be REGISTRY/REPOSITORY:TAG: %w", err)
	}
	index := mutate.IndexMediaType(empty.Index, types.DockerManifestList)
	for _, archive := range archives {
		saved, err := tarball.ImageFromPath(archive, nil)
		if err != nil {
			return "", err
		}
		config, err := saved.ConfigFile()
		if err != nil {
			return "", err
		}
		index = mutate.AppendManifests(index, mutate.IndexAddendum{Add: saved, Descriptor: v1.Descriptor{Platform: config.Platform()}})
	}
	if err := remote.WriteIndex(tag, index, remote.WithContext(ctx), remote.WithAuthFromKeychain(authn.DefaultKeychain)); err != nil {
		return "", fmt.Errorf("push %s: %w", tag, err)
	}
	digest, err := index.Digest()
	return digest.String(), err
}
