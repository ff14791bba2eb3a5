package service

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
)

// UntilSignalled returns a context that ends when the process is told to stop.
func UntilSignalled(ctx context.Context) (context.Context, context.CancelFunc) {
	// When the runtime restarts, the pipe behind standard output may break.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	return signal.NotifyContext(ctx, syscall.SIGTERM, syscall.SIGINT)
}

// BootID returns that of the node whose root is hostRoot.
func BootID(hostRoot string) (string, error) {
	id, err := os.ReadFile(filepath.Join(hostRoot, "proc/sys/kernel/random/boot_id"))
	if err != nil {
		return "", fmt.Errorf("read the node's boot ID; is its /proc under --host-root? %w", err)
	}
	return strings.TrimSpace(string(id)), nil
}
