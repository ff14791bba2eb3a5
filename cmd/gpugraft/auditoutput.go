package main

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"time"
	"unicode/utf8"

	"github.com/gpugraft/gpugraft/internal/termsafe"
)

const (
	// tableBatch is how many rows are aligned together. Columns only grow after that.
	tableBatch = 1000
	// widestColumn keeps one long name from pushing every row apart.
	widestColumn = 80
)

// auditOutput prints a table or lines of JSON, of any length, with nothing in
// them that a terminal would act on.
type auditOutput struct {
	out      *bufio.Writer
	messages io.Writer
	json     bool
	zone     *time.Location
	// live prints each row at once.
	live bool

	header  []string
	widths  []int
	waiting [][]string
}

func newAuditOutput(out, messages io.Writer, asJSON bool, zone *time.Location) *auditOutput {
	return &auditOutput{out: bufio.NewWriter(out), messages: messages, json: asJSON, zone: zone}
}

func (o *auditOutput) warn(text string) { fmt.Fprintln(o.messages, "warning:", termsafe.Clean(text)) }

// note tells the reader of a table what it is about.
func (o *auditOutput) note(text string) {
	if !o.json {
		fmt.Fprintln(o.messages, text)
	}
}

func (o *auditOutput) time(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return t.In(o.zone).Format("2006-01-02T15:04:05.000Z07:00")
}

// begin sets the header, which is printed with the first row.
func (o *auditOutput) begin(header ...string) {
	o.header, o.widths = header, make([]int, len(header))
}

func (o *auditOutput) row(cells ...string) error {
	if o.header != nil {
		o.waiting, o.header = append(o.waiting, o.header), nil
	}
	for i, cell := range cells {
		cells[i] = termsafe.Clean(cmp.Or(cell, "-"))
	}
	if o.waiting = append(o.waiting, cells); o.live || len(o.waiting) >= tableBatch {
		return o.flush()
	}
	return nil
}

func (o *auditOutput) flush() error {
	for _, cells := range o.waiting {
		for i, cell := range cells {
			o.widths[i] = max(o.widths[i], min(utf8.RuneCountInString(cell), widestColumn))
		}
	}
	for _, cells := range o.waiting {
		last := len(cells) - 1
		for i, cell := range cells[:last] {
			fmt.Fprintf(o.out, "%-*s  ", o.widths[i], cell)
		}
		fmt.Fprintln(o.out, cells[last])
	}
	o.waiting = o.waiting[:0]
	return o.out.Flush()
}

// object takes the results of json.Marshal.
func (o *auditOutput) object(text []byte, err error) error {
	var compact bytes.Buffer
	if err := cmp.Or(err, json.Compact(&compact, text)); err != nil {
		return err
	}
	if _, err := o.out.Write(append(termsafe.JSON(compact.Bytes()), '\n')); err != nil || !o.live {
		return err
	}
	return o.out.Flush()
}

// end takes the error with which the rows ended.
func (o *auditOutput) end(err error) error {
	if err == nil && o.header != nil {
		o.note("Nothing matches.")
	}
	return cmp.Or(err, o.flush())
}
