package auditquery

import (
	"bytes"
	"encoding/json"
	"errors"
	"regexp"
)

const (
	// dockerChunk is the length at which Docker splits a line.
	dockerChunk = 16 << 10
	maxWrappers = 4
)

var (
	errTorn    = errors.New("it is torn, or is not one JSON object on one line")
	errTooLong = errors.New("it is longer than 1 MiB")

	// linePrefix is what kubectl's --prefix and --timestamps and a CRI log put before a line.
	linePrefix = regexp.MustCompile(`^(\[[^\]\s]+\] )?(?:\d{4}-\d\d-\d\dT\S+ (?:(stdout|stderr) ([PF])\S*(?: |$))?)?`)
)

// wrapper holds the fields under which log collectors keep a container's line.
type wrapper struct {
	Log          json.RawMessage `json:"log"`
	Message      json.RawMessage `json:"message"`
	Line         json.RawMessage `json:"line"`
	TextPayload  json.RawMessage `json:"textPayload"`
	JSONPayload  json.RawMessage `json:"jsonPayload"`
	LogProcessed json.RawMessage `json:"log_processed"`
	Source       json.RawMessage `json:"_source"`

	Stream string `json:"stream"`
	// Fluent Bit has two names for CRI's P or F.
	Logtag string `json:"logtag"`
	P      string `json:"_p"`

	// These show a record whose fields were reordered, or merged with the collector's.
	Seq   json.RawMessage `json:"seq"`
	Event json.RawMessage `json:"event"`
}

// unwrapper finds the records in one file's lines.
type unwrapper struct {
	// partial holds the beginnings of split lines, by kubectl's prefix.
	partial map[string][]byte
}

// unwrap returns a line's record, or nil if the line is something else or is to be continued.
func (u *unwrapper) unwrap(line []byte, depth int) ([]byte, error) {
	// Files that were joined have a byte order mark inside, and power loss leaves zeros.
	line = bytes.TrimRight(bytes.TrimLeft(line, "\ufeff\x00 \t"), "\r\n")
	if !bytes.HasPrefix(line, []byte("{")) {
		match := linePrefix.FindSubmatch(line)
		origin, stream, tag := string(match[1]), string(match[2]), string(match[3])
		if line = line[len(match[0]):]; stream == "stderr" {
			return nil, nil
		} else if stream != "" {
			var err error
			if line, err = u.join(origin, line, tag == "P"); err != nil {
				return nil, err
			}
		}
	}
	switch line = bytes.TrimSpace(line); {
	case bytes.HasPrefix(line, []byte(`{"version":`)):
		return line, nil
	case bytes.HasPrefix(line, []byte("{")) && depth < maxWrappers:
		return u.open(line, depth)
	case bytes.Contains(line, []byte(`"seq":`)), bytes.HasSuffix(line, []byte("}")) && bytes.Contains(line, []byte(`":`)):
		return nil, errTorn
	}
	return nil, nil
}

func (u *unwrapper) open(object []byte, depth int) ([]byte, error) {
	var w wrapper
	if _, torn := errors.AsType[*json.SyntaxError](json.Unmarshal(object, &w)); torn {
		return nil, errTorn
	}
	if w.Stream == "stderr" {
		return nil, nil
	}
	for _, inner := range []json.RawMessage{w.Log, w.Message, w.Line, w.TextPayload, w.JSONPayload, w.LogProcessed, w.Source} {
		if inner == nil {
			continue
		}
		var text string
		if json.Unmarshal(inner, &text) == nil {
			chunk := []byte(text)
			split := len(chunk) == dockerChunk && !bytes.HasSuffix(chunk, []byte("\n")) && !json.Valid(chunk)
			var err error
			if inner, err = u.join("wrapped", chunk, split || w.Logtag == "P" || w.P == "P"); err != nil {
				return nil, err
			}
		}
		if record, err := u.unwrap(inner, depth+1); record != nil || err != nil {
			return record, err
		}
	}
	if w.Seq != nil && w.Event != nil {
		return object, nil
	}
	return nil, nil
}

// join returns a whole line, or nil while more of it is to come.
func (u *unwrapper) join(origin string, chunk []byte, more bool) ([]byte, error) {
	line := u.partial[origin]
	line = append(line, chunk...)
	delete(u.partial, origin)
	if len(line) > maxLine {
		return nil, errTooLong
	}
	if more {
		u.partial[origin] = line
		return nil, nil
	}
	return line, nil
}
