// Package termsafe makes text that others wrote safe to print on a terminal.
package termsafe

import (
	"fmt"
	"strconv"
	"strings"
	"unicode/utf16"
	"unicode/utf8"
)

// Clean returns text as one line of visible characters. Whatever a terminal
// might act on, or not show, is spelled as in Go source: control characters
// (tab and newline among them), marks that reorder text, and invalid UTF-8.
func Clean(text string) string {
	var clean strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		char := text[:size]
		if !strconv.IsPrint(r) || r == utf8.RuneError && size == 1 {
			quoted := strconv.Quote(char)
			char = quoted[1 : len(quoted)-1]
		}
		clean.WriteString(char)
		text = text[size:]
	}
	return clean.String()
}

// JSON escapes the control characters that JSON allows in a string, which leaves the value the same. The text must be compact.
func JSON(text []byte) []byte {
	clean := make([]byte, 0, len(text)+1)
	for _, r := range string(text) {
		if strconv.IsPrint(r) {
			clean = utf8.AppendRune(clean, r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			clean = fmt.Appendf(clean, `\u%04x`, unit)
		}
	}
	return clean
}
