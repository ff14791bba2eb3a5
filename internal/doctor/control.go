package doctor

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"path/filepath"
	"syscall"
	"time"
)

// controlTimeout leaves time to ask a second instance when the first is frozen.
const controlTimeout = 3 * time.Second

var errNoControl = errors.New("no driver listens on a control socket")

type answer struct {
	status int
	body   []byte
}

// findControl returns the first of the state folder's control sockets that answers /readyz.
func findControl(ctx context.Context, stateDir string) (socket string, readiness answer, err error) {
	sockets, _ := filepath.Glob(filepath.Join(stateDir, "control", "*.sock"))
	err = errNoControl
	for _, socket := range sockets {
		readiness, askErr := ask(ctx, socket, "/readyz")
		switch {
		case askErr == nil:
			return socket, readiness, nil
		// An instance that is killed leaves its socket behind.
		case !errors.Is(askErr, syscall.ECONNREFUSED) && !errors.Is(askErr, fs.ErrNotExist):
			err = fmt.Errorf("the driver does not answer on %s: %w", socket, askErr)
		}
	}
	return "", answer{}, err
}

func ask(ctx context.Context, socket, path string) (answer, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://gpugraft"+path, nil)
	if err != nil {
		return answer{}, err
	}
	client := http.Client{Timeout: controlTimeout, Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", socket)
		},
	}}
	response, err := client.Do(request)
	if err != nil {
		return answer{}, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(io.LimitReader(response.Body, MaxFileSize))
	return answer{response.StatusCode, body}, err
}
