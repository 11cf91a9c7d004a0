package main

import (
	"fmt"
	"html"
	"strings"
)

func verdict(met bool) string {
	if met {
		return "met"
	}
	return "**missed**"
}

func (r result) speedup() float64 { return r.baseline.took.Seconds() / r.ours.took.Seconds() }

func (b *bench) table() string {
	var t strings.Builder
	if len(b.races) > 0 {
		fmt.Fprintf(&t, "| work, on %d nodes | ours | baseline | speed | target | writes a node, ours | baseline |\n|---|--:|--:|--:|---|--:|--:|\n", *nodes)
	}
	for _, r := range b.races {
		target := "none"
		if r.target > 0 {
			target = fmt.Sprintf("%g×, %s", r.target, verdict(r.speedup() >= r.target))
		}
		fmt.Fprintf(&t, "| %s | %.1f s | %.1f s | %.2f× | %s | %.1f | %.1f |\n",
			r.name, r.ours.took.Seconds(), r.baseline.took.Seconds(), r.speedup(), target, r.ours.writes, r.baseline.writes)
	}
	if len(b.checks) > 0 {
		t.WriteString("\n| the large fleet | measured | target |\n|---|---|---|\n")
	}
	for _, c := range b.checks {
		fmt.Fprintf(&t, "| %s | %s | %s, %s |\n", c.name, c.measured, c.target, verdict(c.met))
	}
	return t.String()
}

func (b *bench) chart() string {
	const (
		left, span, row, top = 270, 400, 46, 56
		ours, baseline       = "#1f6feb", "#a8b1bb"
	)
	longest := 1.0
	for _, r := range b.races {
		longest = max(longest, r.ours.took.Seconds(), r.baseline.took.Seconds())
	}
	var svg strings.Builder
	bar := func(x, y int, width float64, colour, label string) {
		fmt.Fprintf(&svg, `<rect x="%d" y="%d" width="%.0f" height="15" fill="%s"/><text x="%.0f" y="%d">%s</text>`+"\n", x, y, width, colour, float64(x)+width+6, y+12, label)
	}
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" width="760" height="%d" font-family="sans-serif" font-size="13" fill="#1f2328">`+"\n", top+row*len(b.races))
	fmt.Fprintf(&svg, `<rect width="100%%" height="100%%" fill="white"/><text x="10" y="27" font-weight="bold">Seconds for %d nodes</text>`+"\n", *nodes)
	bar(left, 15, 15, ours, "ds-readiness-controller")
	bar(left+190, 15, 15, baseline, "built-in controller and an untainter")
	for i, r := range b.races {
		y := top + i*row
		fmt.Fprintf(&svg, `<text x="10" y="%d">%s</text>`+"\n", y+20, html.EscapeString(r.name))
		bar(left, y, span*r.ours.took.Seconds()/longest, ours, fmt.Sprintf("%.1f", r.ours.took.Seconds()))
		bar(left, y+17, span*r.baseline.took.Seconds()/longest, baseline, fmt.Sprintf("%.1f", r.baseline.took.Seconds()))
	}
	return svg.String() + "</svg>\n"
}
