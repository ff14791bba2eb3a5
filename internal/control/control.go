// Package control is how gpugraft's commands reach a driver that runs: by HTTP on
// a socket in its state folder, which only root can open.
package control

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"
)

const (
	// CallLimit leaves time to ask a second instance when the first is frozen.
	CallLimit = 3 * time.Second
	maxAnswer = 16 << 20
)

func folder(stateDir string) string { return filepath.Join(stateDir, "control") }

// Listen opens this process's socket, and clears away those of instances that were killed.
func Listen(ctx context.Context, stateDir string) (net.Listener, error) {
	if err := os.MkdirAll(folder(stateDir), 0o700); err != nil {
		return nil, err
	}
	for _, socket := range sockets(stateDir) {
		if connection, err := new(net.Dialer).DialContext(ctx, "unix", socket); err == nil {
			_ = connection.Close()
		} else if errors.Is(err, syscall.ECONNREFUSED) {
			_ = os.Remove(socket)
		}
	}
	// The oldest instance, which leads, comes first by name.
	return new(net.ListenConfig).Listen(ctx, "unix", filepath.Join(folder(stateDir), fmt.Sprintf("%x.sock", time.Now().UnixMicro())))
}

func sockets(stateDir string) []string {
	entries, _ := os.ReadDir(folder(stateDir))
	var paths []string
	for _, entry := range entries {
		if strings.HasSuffix(entry.Name(), ".sock") {
			paths = append(paths, filepath.Join(folder(stateDir), entry.Name()))
		}
	}
	return paths
}

// ErrNoDriver means that no instance listens.
var ErrNoDriver = errors.New("no driver answers")

// Refusal is an answer other than 200.
type Refusal string

func (r Refusal) Error() string { return string(r) }

// Call asks the first instance that answers. Its error is ErrNoDriver, a Refusal,
// or else that of an instance that listens and does not answer.
func Call(ctx context.Context, stateDir, method, path string) ([]byte, error) {
	return CallWithin(ctx, CallLimit, stateDir, method, path)
}

// CallWithin gives each instance that long to answer.
func CallWithin(ctx context.Context, limit time.Duration, stateDir, method, path string) ([]byte, error) {
	failure := fmt.Errorf("%w in %s; run this as root in the driver's pod, set --state-dir, or try gpugraft doctor", ErrNoDriver, folder(stateDir))
	for _, socket := range sockets(stateDir) {
		switch answer, status, err := call(ctx, limit, socket, method, path); {
		case errors.Is(err, syscall.ECONNREFUSED), errors.Is(err, fs.ErrNotExist): // An instance that is killed leaves its socket behind.
		case err != nil:
			failure = fmt.Errorf("the driver does not answer on %s: %w", socket, err)
		case status != http.StatusOK:
			return answer, Refusal(strings.TrimSpace(string(answer)))
		default:
			return answer, nil
		}
	}
	return nil, failure
}

func call(ctx context.Context, limit time.Duration, socket, method, path string) (answer []byte, status int, err error) {
	request, err := http.NewRequestWithContext(ctx, method, "http://gpugraft"+path, nil)
	if err != nil {
		return nil, 0, err
	}
	client := http.Client{Timeout: limit, Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", socket)
		},
	}}
	response, err := client.Do(request)
	if err != nil {
		return nil, 0, err
	}
	defer response.Body.Close()
	answer, err = io.ReadAll(io.LimitReader(response.Body, maxAnswer))
	return answer, response.StatusCode, err
}
