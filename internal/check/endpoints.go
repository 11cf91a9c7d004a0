package check

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	"k8s.io/client-go/transport"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/placeholder"
)

// Endpoints are the addresses that have credentials or a CA. They come from a flag,
// and never from the ConfigMap, so that editing that cannot send them elsewhere.
type Endpoints []endpoint

type endpoint struct {
	url    *url.URL
	folder string
}

// Set adds URL=FOLDER. It is part of pflag's Value.
func (e *Endpoints) Set(text string) error {
	i := strings.LastIndex(text, "=")
	if i < 0 || text[i+1:] == "" {
		return errors.New("write URL=FOLDER")
	}
	if strings.ContainsAny(text[:i], "$?#") {
		return errors.New("the URL may have a path, but no placeholder, query or fragment")
	}
	address, mistake := placeholder.Example.URL(text[:i])
	if mistake != nil {
		return mistake
	}
	*e = append(*e, endpoint{url: address, folder: text[i+1:]})
	return nil
}

func (e *Endpoints) String() string {
	var texts []string
	for _, one := range *e {
		texts = append(texts, one.url.String()+"="+one.folder)
	}
	return strings.Join(texts, " ")
}

// Type is part of pflag's Value.
func (*Endpoints) Type() string { return "URL=FOLDER" }

// covers reports whether a URL has the endpoint's scheme, host and port, and lies under its path.
func (e endpoint) covers(target *url.URL) bool {
	port := func(u *url.URL) string {
		return cmp.Or(u.Port(), map[string]string{"http": "80", "https": "443"}[u.Scheme])
	}
	return e.url.Scheme == target.Scheme && strings.EqualFold(e.url.Hostname(), target.Hostname()) && port(e.url) == port(target) &&
		strings.HasPrefix(target.EscapedPath()+"/", strings.TrimSuffix(e.url.EscapedPath(), "/")+"/")
}

// transportFor reads the files for each question, so that credentials can be rotated. The longest path that covers the URL decides.
func (e Endpoints) transportFor(target *url.URL) (http.RoundTripper, error) {
	var best *endpoint
	for i, one := range e {
		if one.covers(target) && (best == nil || len(one.url.Path) > len(best.url.Path)) {
			best = &e[i]
		}
	}
	settings := &transport.Config{UserAgent: names.Program}
	if best != nil {
		if err := best.read(settings); err != nil {
			return nil, err
		}
	}
	tlsConfig, err := transport.TLSConfigFor(settings)
	if err != nil {
		return nil, fmt.Errorf("the certificates for %s: %w", target.Host, err)
	}
	return transport.HTTPWrappersForConfig(settings, &http.Transport{Proxy: http.ProxyFromEnvironment, TLSClientConfig: tlsConfig, DisableKeepAlives: true})
}

// read takes the files that there are. Their names are the keys of Kubernetes' own kinds of Secret.
func (e endpoint) read(into *transport.Config) error {
	files := map[string][]byte{}
	for _, name := range []string{"token", "username", "password", "ca.crt", "tls.crt", "tls.key"} {
		switch content, err := os.ReadFile(filepath.Join(e.folder, name)); {
		case err == nil:
			files[name] = content
		case !errors.Is(err, fs.ErrNotExist):
			return err
		}
	}
	if len(files) == 0 {
		return fmt.Errorf("%s has no token, username, password, ca.crt, tls.crt or tls.key for %s; check the Secret that the chart's checkEndpoints names", e.folder, e.url)
	}
	line := func(name string) string { return strings.TrimRight(string(files[name]), "\r\n") }
	into.BearerToken, into.Username, into.Password = line("token"), line("username"), line("password")
	into.TLS = transport.TLSConfig{CAData: files["ca.crt"], CertData: files["tls.crt"], KeyData: files["tls.key"]}
	return nil
}
