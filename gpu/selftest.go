package gpu

import (
	"context"
	"fmt"
	"io"
	"os/exec"
	"regexp"
	"slices"

	"github.com/gpugraft/gpugraft/gpu/internal/cuda"
)

// SelfTest checks, from inside a container, that its GPUs work: nvidia-smi and
// CUDA list the same ones, and each runs a kernel. If want is not 0, there must
// be that many. It loads libcuda for good, so its process should do nothing else.
func SelfTest(ctx context.Context, want int, out io.Writer) error {
	listing, err := exec.CommandContext(ctx, "nvidia-smi", "-L").CombinedOutput()
	if err != nil {
		return fmt.Errorf("nvidia-smi -L: %w: %s", err, listing)
	}
	_, _ = out.Write(listing)
	// A card that shows partitions is only their frame. CUDA's UUIDs do not say which kind they are.
	var listed []string
	partitions := 0
	for _, card := range regexp.MustCompile(`(?m)^GPU `).Split(string(listing), -1)[1:] {
		found := regexp.MustCompile(`(?:GPU|MIG)-[0-9a-f-]{36}`).FindAllString(card, -1)
		if len(found) > 1 {
			found = found[1:]
			partitions += len(found)
		}
		listed = append(listed, found...)
	}
	if len(listed) == 0 || want != 0 && len(listed) != want {
		return fmt.Errorf("nvidia-smi lists %d GPUs, and the container should have %d", len(listed), max(want, 1))
	}

	version, count, err := cuda.Open()
	if err != nil {
		return fmt.Errorf("start CUDA: %w", err)
	}
	// With partitions, a process may be given only the first.
	if count != len(listed) && (partitions == 0 || count == 0 || count > len(listed)) {
		return fmt.Errorf("CUDA has %d devices, and nvidia-smi lists %d", count, len(listed))
	}
	for ordinal := range count {
		uuid, err := cuda.Exercise(ordinal)
		if err != nil {
			return fmt.Errorf("CUDA device %d: %w", ordinal, err)
		}
		i := slices.IndexFunc(listed, func(known string) bool { return known[len("GPU"):] == uuid[len("GPU"):] })
		if i < 0 {
			return fmt.Errorf("CUDA device %d is %s, which nvidia-smi does not list", ordinal, uuid)
		}
		_, _ = fmt.Fprintf(out, "%s ran a kernel with CUDA %d.%d\n", listed[i], version/1000, version%1000/10)
	}
	return nil
}
