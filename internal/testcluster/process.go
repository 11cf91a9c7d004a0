package testcluster

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/names"
)

// Binary is the path of the built controller.
type Binary string

// Build compiles the controller.
func Build(t testing.TB, flags ...string) Binary {
	t.Helper()
	return build(t, Root(t), flags...)
}

// BuildCommit compiles the controller as it was at a commit. It needs git, and a clone that has the commit.
func BuildCommit(t testing.TB, commit string) Binary {
	t.Helper()
	// A compiler beside it can keep an apiserver from starting in time.
	starting.Lock()
	defer starting.Unlock()
	source := t.TempDir()
	unpack := exec.CommandContext(context.Background(), "sh", "-c", `git archive "$1" | tar -x -C "$2"`, "sh", commit, source)
	unpack.Dir = Root(t)
	if output, err := unpack.CombinedOutput(); err != nil {
		t.Fatalf("reading commit %s: %v\n%s", commit, err, output)
	}
	return build(t, source)
}

func build(t testing.TB, source string, flags ...string) Binary {
	t.Helper()
	path := filepath.Join(t.TempDir(), names.Program)
	build := exec.CommandContext(context.Background(), "go", slices.Concat([]string{"build", "-buildvcs=false", "-o", path}, flags, []string{"./cmd/" + names.Program})...)
	build.Dir = source
	if output, err := build.CombinedOutput(); err != nil {
		t.Fatalf("building the controller: %v\n%s", err, output)
	}
	return Binary(path)
}

// Process is a running controller.
type Process struct {
	*os.Process
	cluster *Cluster
	mu      sync.Mutex
	log     bytes.Buffer
	exited  chan struct{}
	err     error
}

// Write takes the process's log.
func (p *Process) Write(text []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.log.Write(text)
}

// ServiceAccount returns the configuration of the ServiceAccount that deploy/install.yaml sets up.
func (c *Cluster) ServiceAccount() *rest.Config {
	c.T.Helper()
	request := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{ExpirationSeconds: new(int64(7 * 24 * 3600))}}
	token, err := c.Client.CoreV1().ServiceAccounts(Namespace).CreateToken(c.Context, names.Program, request, metav1.CreateOptions{})
	c.Must(err)
	config := c.Admin()
	config.BearerToken = token.Status.Token
	return config
}

// Run starts the controller under its ServiceAccount, without leader election
// and knowing whether the built-in controller runs. Later flags win.
func (c *Cluster) Run(binary Binary, flags ...string) *Process {
	c.T.Helper()
	builtin := "absent"
	if c.Builtin {
		builtin = "present"
	}
	cmd := exec.CommandContext(context.Background(), string(binary), append([]string{
		"--kubeconfig=" + c.Kubeconfig(c.ServiceAccount()), "--builtin-controller=" + builtin, "--leader-elect=false",
		"--metrics-bind-address=127.0.0.1:0", "--health-probe-bind-address=127.0.0.1:0",
	}, flags...)...)
	p := &Process{cluster: c, exited: make(chan struct{})}
	cmd.Stderr = p
	c.Must(cmd.Start())
	p.Process = cmd.Process
	go func() {
		p.err = cmd.Wait()
		close(p.exited)
	}()
	c.T.Cleanup(func() {
		p.Crash()
		// The log is printed only for a test that has failed by now.
		c.Promises.Check()
		log := p.Log()
		if strings.Contains(log, "DATA RACE") || strings.Contains(log, "\npanic: ") || strings.Contains(log, "Observed a panic") {
			c.T.Errorf("the controller had a race or a panic:\n%s", log)
		} else if c.T.Failed() {
			c.T.Logf("the end of the controller's log:\n%s", log[max(0, len(log)-12000):])
		}
	})
	return p
}

// Log is all that the controller has logged.
func (p *Process) Log() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.log.String()
}

// Crash is kill -9.
func (p *Process) Crash() {
	_ = p.Kill() // it may have exited
	<-p.exited
}

// Stop sends SIGTERM, and returns how the process ended.
func (p *Process) Stop() error {
	if err := p.Signal(syscall.SIGTERM); err != nil {
		return err
	}
	<-p.exited
	return p.err
}

// Exited reports whether the process has ended.
func (p *Process) Exited() bool {
	select {
	case <-p.exited:
		return true
	default:
		return false
	}
}

var serving = regexp.MustCompile(`address"?[=:]"(127\.0\.0\.1:\d+)"`)

// Get returns the body of one of the controller's endpoints.
func (p *Process) Get(path string) (string, error) {
	address := serving.FindStringSubmatch(p.Log())
	if address == nil {
		return "", fmt.Errorf("the controller serves nothing yet: %s", p.Log())
	}
	request, err := http.NewRequestWithContext(p.cluster.Context, http.MethodGet, "http://"+address[1]+path, nil)
	if err != nil {
		return "", err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return string(body), cmp.Or(err, Want(response.StatusCode == http.StatusOK, "%s: %s", path, response.Status))
}

// WaitReady waits for /readyz.
func (p *Process) WaitReady() *Process {
	p.cluster.T.Helper()
	p.cluster.Eventually(func() error { return Err(p.Get("/readyz")) })
	return p
}

// Metrics scrapes the controller.
func (p *Process) Metrics() (map[string]*dto.MetricFamily, error) {
	text, err := p.Get("/metrics")
	if err != nil {
		return nil, err
	}
	parser := expfmt.NewTextParser(model.UTF8Validation)
	return parser.TextToMetricFamilies(strings.NewReader(text))
}

// Metric sums a metric's series that have all the given label values. A histogram gives its count.
func (p *Process) Metric(name string, values ...string) (float64, error) {
	families, err := p.Metrics()
	sum := 0.0
	for _, m := range families[name].GetMetric() {
		lacks := func(value string) bool {
			return !slices.ContainsFunc(m.GetLabel(), func(l *dto.LabelPair) bool { return l.GetValue() == value })
		}
		if !slices.ContainsFunc(values, lacks) {
			sum += m.GetGauge().GetValue() + m.GetCounter().GetValue() + float64(m.GetHistogram().GetSampleCount())
		}
	}
	return sum, cmp.Or(err, Want(families[name] != nil, "there is no metric %s", name))
}

// Command prepares a subcommand that runs as an administrator.
func (c *Cluster) Command(binary Binary, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(c.Context, string(binary), args...)
	cmd.Env = append(os.Environ(), "KUBECONFIG="+c.Kubeconfig(c.Admin()))
	return cmd
}
