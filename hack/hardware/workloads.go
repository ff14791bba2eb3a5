package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/gpugraft/gpugraft/hack/hardware/internal/client"
	"github.com/gpugraft/gpugraft/hack/hardware/internal/recording"
)

// A workload, here or in frameworks.py, prints lines that begin with these words.
const (
	resultLine = "result: "
	// mappedLine names a file that the process has loaded.
	mappedLine = "mapped: "
	// absentLine says what the machine lacks for the workload.
	absentLine = "absent: "
)

// onCPU, as a workload's argument, lets it run without a GPU.
const onCPU = "cpu"

const (
	chunkMiB = 256
	// wantedMiB is what "allocate" tries to get.
	wantedMiB = 3072
	// workMiB is what "work" keeps while it runs kernels, until it is killed.
	workMiB = 1024
)

// runWorkload is the kit's other role: what it starts in a container, or in a process of its own.
func runWorkload(name, argument string) error {
	result, err := workload(name, argument)
	if errors.Is(err, client.ErrNoLibrary) {
		fmt.Println(absentLine + err.Error())
		return nil
	} else if err != nil {
		return err
	}
	fmt.Println(resultLine + result)
	maps, err := os.ReadFile("/proc/self/maps")
	for line := range strings.Lines(string(maps)) {
		if i := strings.IndexByte(line, '/'); i >= 0 {
			fmt.Print(mappedLine + line[i:])
		}
	}
	return err
}

func workload(name, argument string) (string, error) {
	switch name {
	case "record":
		return "", recording.Record(argument, os.Stdout)
	case "search":
		return search(), nil
	case "egl", "vulkan":
		try := client.DrawWithEGL
		if name == "vulkan" {
			try = client.SubmitWithVulkan
		}
		count, device, err := try(argument == onCPU)
		return fmt.Sprintf("%d x %s", count, device), err
	case "allocate", "hold", "stray", "work":
		return useCUDA(name)
	}
	return "", fmt.Errorf("there is no workload %q", name)
}

// search loads what it can of a driver, and lists the programs and nodes of one.
func search() string {
	for _, name := range []string{"libcuda.so", "libcuda.so.1", "libnvidia-ml.so.1", "libnvidia-ptxjitcompiler.so.1", "libEGL_nvidia.so.0", "libGLX_nvidia.so.0"} {
		_ = client.Load(name) // One that loads is among the mapped files.
	}
	found, _ := filepath.Glob("/dev/nvidia*")
	if program, err := exec.LookPath("nvidia-smi"); err == nil {
		found = append(found, program)
	}
	return strings.Join(found, " ")
}

func useCUDA(name string) (string, error) {
	cuda, err := client.StartCUDA()
	if err != nil {
		return "", err
	}
	switch name {
	case "stray":
		if err := cuda.Stray(); err != nil {
			return err.Error(), nil
		}
		return "no error", nil
	case "work":
		for err = cuda.Allocate(workMiB << 20); err == nil; time.Sleep(10 * time.Millisecond) {
			err = cuda.Spin()
		}
		return "", err
	case "hold":
		fmt.Println("holding")
		_, err := io.Copy(io.Discard, os.Stdin)
		return "", err
	}
	for got := 0; got < wantedMiB; got += chunkMiB {
		if err := cuda.Allocate(chunkMiB << 20); err != nil {
			return fmt.Sprintf("%d MiB, then %v", got, err), nil
		}
	}
	return fmt.Sprint(wantedMiB, " MiB"), nil
}

// output is what a program printed.
type output string

// lines returns the rest of each line that has a prefix.
func (o output) lines(prefix string) (found []string) {
	for line := range strings.Lines(string(o)) {
		if rest, ok := strings.CutPrefix(line, prefix); ok {
			found = append(found, strings.TrimSpace(rest))
		}
	}
	return found
}

func (o output) result() string { return strings.Join(o.lines(resultLine), "; ") }

// lastWords is where programs give the cause of a failure.
func (o output) lastWords() string {
	text := strings.TrimSpace(string(o))
	return text[strings.LastIndexByte(text, '\n')+1:]
}
