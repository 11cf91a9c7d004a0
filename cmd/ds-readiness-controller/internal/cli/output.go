package cli

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strings"
	"text/tabwriter"

	"golang.org/x/term"
	"sigs.k8s.io/yaml"
)

// format is the value of -o.
type format string

const (
	asText format = ""
	asJSON format = "json"
	asYAML format = "yaml"
)

func (f *format) Set(value string) error {
	*f = format(value)
	if *f != asJSON && *f != asYAML {
		return fmt.Errorf("write %s or %s", asJSON, asYAML)
	}
	return nil
}

func (f *format) String() string { return string(*f) }
func (*format) Type() string     { return "json|yaml" }

// result is what a subcommand prints: as text, or by its JSON form.
type result interface{ write(*page) }

func (s *session) render(r result) ([]byte, error) {
	switch s.format {
	case asJSON:
		text, err := json.MarshalIndent(r, "", "  ")
		return append(text, '\n'), err
	case asYAML:
		return yaml.Marshal(r)
	default:
		p := &page{coloured: terminal(s.Out) && os.Getenv("NO_COLOR") == "" && os.Getenv("TERM") != "dumb"}
		r.write(p)
		return []byte(p.String()), nil
	}
}

func (s *session) print(r result) error {
	text, err := s.render(r)
	if err == nil {
		_, err = s.Out.Write(text)
	}
	return err
}

// remark is for what must stay out of a pipe.
func (s *session) remark(format string, args ...any) {
	_, _ = fmt.Fprintf(s.ErrOut, format+"\n", args...) // there is nowhere else to tell
}

func terminal(w io.Writer) bool {
	file, ok := w.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

// page is text for people.
type page struct {
	strings.Builder
	coloured bool
}

// colour codes are all as long, so that coloured columns line up.
type colour string

const (
	red    colour = "31"
	green  colour = "32"
	yellow colour = "33"
	plain  colour = "39"
)

func (p *page) in(c colour, text string) string {
	if !p.coloured {
		return text
	}
	return "\x1b[" + string(c) + "m" + text + "\x1b[0m"
}

func (p *page) line(format string, args ...any) { fmt.Fprintf(p, format+"\n", args...) }

func (p *page) table(rows [][]string) {
	w := tabwriter.NewWriter(p, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		_, _ = fmt.Fprintln(w, strings.Join(row, "\t")) // a Builder cannot fail
	}
	_ = w.Flush()
}

func (p *page) warnings(all []string) {
	for _, warning := range all {
		p.line("%s %s", p.in(yellow, "Warning:"), warning)
	}
}

func counted(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

// someOf lists the first few of many names.
func someOf(all []string) string {
	const shown = 5
	if len(all) <= shown {
		return strings.Join(all, ", ")
	}
	return fmt.Sprintf("%s and %d more", strings.Join(all[:shown], ", "), len(all)-shown)
}
