// Package termsafe makes text that others wrote safe to print on a terminal.
package termsafe

import (
	"strconv"
	"strings"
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
