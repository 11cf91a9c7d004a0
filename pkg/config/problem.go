package config

import (
	"fmt"
	"strings"
)

// Problem is one mistake in the input.
type Problem struct {
	Key   string // the ConfigMap key, if the mistake is in one
	Line  int    // counted from 1 within the key; 0 if unknown
	Field string // such as spec.template.spec.containers[0].image
	Cause string
	Mend  string
}

func (p Problem) Error() string {
	var place []string
	if p.Key != "" {
		place = append(place, p.Key)
	}
	if p.Line > 0 {
		place = append(place, fmt.Sprintf("line %d", p.Line))
	}
	if p.Field != "" {
		place = append(place, p.Field)
	}
	text := p.Cause + "; " + p.Mend
	if len(place) == 0 {
		return text
	}
	return strings.Join(place, ", ") + ": " + text
}

// Problems is every mistake that was found. Input with any is refused whole.
type Problems []Problem

// Error lists the first few problems, one a line.
func (ps Problems) Error() string {
	const shown = 5
	var lines []string
	for _, p := range ps[:min(len(ps), shown)] {
		lines = append(lines, p.Error())
	}
	if len(ps) > shown {
		lines = append(lines, fmt.Sprintf("and %d more", len(ps)-shown))
	}
	return strings.Join(lines, "\n")
}
