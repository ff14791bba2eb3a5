package kernel

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"

	"github.com/gpugraft/gpugraft/internal/device"
)

var channelCountLine = regexp.MustCompile(`(?m)^ImexChannelCount: *(\d{1,7})$`)

// Channels are the module's IMEX channels. Their major number differs between nodes, and between boots.
type Channels struct {
	Count int
	major int64
}

// ReadChannels says why if the module has none.
func ReadChannels(hostRoot string) (Channels, error) {
	params, paramsErr := os.ReadFile(filepath.Join(hostRoot, "proc/driver/nvidia/params"))
	devices, err := os.ReadFile(filepath.Join(hostRoot, "proc/devices"))
	if err = errors.Join(paramsErr, err); err != nil {
		return Channels{}, err
	}
	match := channelCountLine.FindSubmatch(params)
	if match == nil {
		return Channels{}, errors.New("this node's NVIDIA driver has no IMEX channels; they came with branch 550")
	}
	c := Channels{major: characterMajors(string(devices))[filepath.Base(device.ChannelDir)]}
	if c.Count, _ = strconv.Atoi(string(match[1])); c.Count == 0 || c.major == 0 {
		return Channels{}, errors.New("IMEX is switched off on this node; load the nvidia module without NVreg_ImexChannelCount=0")
	}
	return c, nil
}

// Node returns one channel's.
func (c Channels) Node(number int) (Node, error) {
	if number >= c.Count {
		return Node{}, fmt.Errorf("this node has no IMEX channel %d, as its NVreg_ImexChannelCount is %d; give all nodes the same count", number, c.Count)
	}
	return Node{Path: fmt.Sprint(device.ChannelDir, "/channel", number), Major: c.major, Minor: int64(number)}, nil
}

// IMEXNode returns the node that lets a process be the IMEX daemon.
func (s State) IMEXNode(hostRoot string) (Node, error) {
	return s.capability(hostRoot, "fabric-imex-mgmt")
}
