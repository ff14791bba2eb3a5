package auditquery

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"github.com/gpugraft/gpugraft/internal/audit"
)

const (
	// maxLine leaves room for the longest record, quoted in a collector's wrapper.
	maxLine = 4 * audit.MaxRecordSize
	// maxSkipWarnings keeps a file of the wrong kind from flooding the terminal.
	maxSkipWarnings = 20
)

// Entry is a record together with its JSON, which may have fields that this
// release does not know. JSON is valid only during the call that it is passed to.
type Entry struct {
	audit.Record
	JSON []byte
}

// reader turns files into entries. One of a newer version has its number, time
// and node, so that it leaves no gap, and no JSON.
type reader struct {
	warn             func(string)
	visit            func(Entry) error
	records, skipped int
}

func (r *reader) readAll(source Source) error {
	if err := source.each(r.readFile); err != nil {
		return err
	}
	if r.skipped > maxSkipWarnings {
		r.warn(fmt.Sprintf("%d lines were skipped in all", r.skipped))
	}
	if r.records == 0 {
		return errors.New("the input has no audit record that can be read; a record is one JSON object on one line")
	}
	return nil
}

func (r *reader) readFile(name string, content io.Reader) error {
	text, err := textOf(content)
	if err != nil {
		return fmt.Errorf("read %s: %w", name, err)
	}
	lines, u, before := bufio.NewReader(text), unwrapper{partial: map[string][]byte{}}, r.records
	var line []byte
	for number := 1; ; number++ {
		var readErr error
		line, readErr = readLine(lines, line[:0])
		entry, err := parseLine(&u, line)
		if err != nil {
			if r.skipped++; r.skipped <= maxSkipWarnings {
				r.warn(fmt.Sprintf("%s:%d: skipped the line: %v", name, number, err))
			}
		}
		if entry.Seq > 0 {
			if entry.JSON != nil {
				r.records++
			}
			if err := r.visit(entry); err != nil {
				return err
			}
		}
		switch {
		case readErr == nil:
			continue
		case errors.Is(readErr, io.ErrUnexpectedEOF), errors.Is(readErr, io.EOF) && len(u.partial) > 0:
			r.warn(fmt.Sprintf("%s is cut short at line %d", name, number))
		case !errors.Is(readErr, io.EOF):
			return fmt.Errorf("read %s: %w", name, readErr)
		case r.records == before && number+len(line) > 1:
			r.warn(name + " has no audit record that can be read")
		}
		return nil
	}
}

// readLine keeps little more than maxLine bytes of a longer line.
func readLine(lines *bufio.Reader, line []byte) ([]byte, error) {
	for {
		chunk, err := lines.ReadSlice('\n')
		if len(line) <= maxLine {
			line = append(line, chunk...)
		}
		if !errors.Is(err, bufio.ErrBufferFull) {
			return line, err
		}
	}
}

func parseLine(u *unwrapper, line []byte) (Entry, error) {
	if len(line) > maxLine {
		return Entry{}, errTooLong
	}
	text, err := u.unwrap(line, 0)
	if text == nil {
		return Entry{}, err
	}
	return parseRecord(text)
}

func parseRecord(text []byte) (Entry, error) {
	var record audit.Record
	err := json.Unmarshal(text, &record)
	_, torn := errors.AsType[*json.SyntaxError](err)
	switch {
	case torn:
		return Entry{}, errTorn
	case record.Version > audit.FormatVersion:
		err = fmt.Errorf("the record has version %d, and this release reads version %d; use a newer gpugraft", record.Version, audit.FormatVersion)
		if record.Time.IsZero() {
			return Entry{}, err
		}
		return Entry{Record: audit.Record{Seq: record.Seq, Time: record.Time, Node: record.Node}}, err
	case err != nil:
		return Entry{}, fmt.Errorf("it is not an audit record: %w", err)
	case record.Version < 1 || record.Seq == 0 || record.Time.IsZero() || record.Event == "":
		return Entry{}, errors.New("an audit record needs a version, seq, time and event")
	}
	return Entry{record, text}, nil
}
